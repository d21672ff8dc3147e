// Python's `Matrix` for the cpu kernels: the file's bytes, packed into strips of 16 rows.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "primitive.h"

namespace md {

namespace nb = nanobind;

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct PackedMatrix {
  std::shared_ptr<Device> device;
  std::shared_ptr<const Projection> projection;

  mx::array embed(const mx::array& ids) const {
    const int count = ids.shape(0);
    auto body = [count, p = projection](Ops& ops, auto& in, float* out) {
      ops.embed(*p, static_cast<const uint32_t*>(in[0]), count, out);
    };
    return lazy_op(device, {count, projection->n_cols}, {checked(ids, {count}, mx::uint32)}, std::move(body));
  }

  mx::array norm_linear(const mx::array& x, const mx::array& norm, float epsilon) const {
    const int count = x.shape(0), n_cols = projection->n_cols;
    auto body = [count, epsilon, p = projection](Ops& ops, auto& in, float* out) {
      ops.norm_linear(floats(in[0]), count, {floats(in[1]), epsilon}, *p, out);
    };
    std::vector inputs{checked(x, {count, n_cols}), checked(norm, {n_cols})};
    return lazy_op(device, {count, projection->rows}, std::move(inputs), std::move(body));
  }

  mx::array linear(const mx::array& x) const {
    const int count = x.shape(0);
    auto body = [count, p = projection](Ops& ops, auto& in, float* out) {
      ops.norm_linear(floats(in[0]), count, {}, *p, out);
    };
    return lazy_op(device, {count, projection->rows}, {checked(x, {count, projection->n_cols})}, std::move(body));
  }

  // Packs the file's rows into matrix `index`, starting at row `top`. Threads may fill different rows concurrently.
  void fill(size_t index, int expert, int top, const Bytes& bytes) const {
    require(index < projection->matrices.size() && expert >= 0 && expert < projection->experts,
            "there is no such matrix");
    const Matrix& m = projection->matrices[index];
    const size_t rows = bytes.size() / m.row_bytes;
    require(top >= 0 && top % kStripRows == 0, "the rows do not start a strip");
    require(bytes.size() % m.row_bytes == 0 && top + rows <= size_t(m.rows), "the bytes do not fit the shape");
    const nb::gil_scoped_release unlocked;
    m.pack(bytes.data(), int(rows), projection->n_cols, top, expert);
  }
};

}  // namespace md
