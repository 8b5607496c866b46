from libc.string cimport memset

cimport cuda_h as cu


cdef inline cu.CUmemLocation location_struct(tuple pair) except *:
    """A `locations.DriverLocation` as the driver's struct."""
    cdef cu.CUmemLocation location
    memset(&location, 0, sizeof(location))
    location.type, location.id = <cu.CUmemLocationType><int>pair[0], pair[1]
    return location
