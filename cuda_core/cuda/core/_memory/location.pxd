from libc.string cimport memset

cimport cuda_h as cu


cdef inline cu.CUmemLocation as_location(tuple place) except *:
    """The driver's form of a `places.Place`."""
    cdef cu.CUmemLocation location
    memset(&location, 0, sizeof(location))
    location.type, location.id = <cu.CUmemLocationType><int>place[0], place[1]
    return location
