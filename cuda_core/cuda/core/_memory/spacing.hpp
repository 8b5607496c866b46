// Where the bytes of an array lie, if there are gaps between its rows or planes.
#pragma once

#include <algorithm>
#include <cstddef>

namespace cuda_core {

// A plane has `height` rows of `width` bytes. Rows start `pitch` bytes apart, and planes `plane_rows` rows apart.
struct Spacing {
    size_t width = 0, height = 0, pitch = 0, plane_rows = 0;  // All are 0 if there are no gaps.

    size_t place_of_row(size_t row) const { return (row / height * plane_rows + row % height) * pitch; }

    // For the `size` bytes from `offset` on, both counted without gaps, calls visit(place, bytes before, length) with
    // each contiguous run.
    template <class Visit>
    void for_each_run(size_t offset, size_t size, Visit visit) const {
        if (!width) return visit(offset, 0, size);
        for (size_t done = 0, row = offset / width, column = offset % width; done < size; ++row, column = 0) {
            const size_t length = std::min(width - column, size - done);
            visit(place_of_row(row) + column, done, length);
            done += length;
        }
    }
};

}  // namespace cuda_core
