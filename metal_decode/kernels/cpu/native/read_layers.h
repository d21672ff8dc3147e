// The dataclasses of layers.py, read once into the structs of ops.h. Every size is checked on the way.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "packed_matrix.h"

namespace md {

// What some parts point into. It holds nothing of Python's, so any thread may drop it.
class KeepAlive {
 public:
  std::shared_ptr<Device> device;

  const Projection* matrix(nb::handle strips) {
    if (strips.is_none()) return nullptr;
    const PackedMatrix& own = nb::cast<const PackedMatrix&>(strips);
    device = own.device;
    kept_.push_back(own.projection);
    return own.projection.get();
  }

  const float* vector(nb::handle array, int64_t size) {
    if (array.is_none()) return nullptr;
    mx::array own = mx::contiguous(nb::cast<mx::array>(array), false, mx::Device::cpu);
    require(own.dtype() == mx::float32 && int64_t(own.size()) == size, "a vector has the wrong size");
    own.eval();
    kept_.push_back(own.data_shared_ptr());
    return own.data<float>();
  }

  const float* vector(std::vector<float> values) {
    const auto own = std::make_shared<std::vector<float>>(std::move(values));
    kept_.push_back(own);
    return own->data();
  }

  Norm norm(nb::handle norm, int size) {
    return norm.is_none() ? Norm{} : Norm{vector(norm.attr("weight"), size), nb::cast<float>(norm.attr("epsilon"))};
  }

 private:
  std::vector<std::shared_ptr<const void>> kept_;
};

template <class T> T get(nb::handle part, const char* name) {
  const nb::object value = part.attr(name);
  return value.is_none() ? T{} : nb::cast<T>(value);
}

inline Attention read_attention(KeepAlive& keep_alive, nb::handle part) {
  const nb::object spec = part.attr("spec"), rope = spec.attr("rope"), query_scale_growth = spec.attr("query_scale_by_position");
  const auto frequencies = get<std::vector<float>>(rope, "frequencies");
  Attention a{};
  a.heads = get<int>(spec, "heads"), a.kv_heads = get<int>(spec, "kv_heads"), a.head_dim = get<int>(spec, "head_dim");
  a.scale = get<float>(spec, "scale"), a.window = get<int>(spec, "window"), a.gated = get<bool>(spec, "gated");
  a.has_k = get<bool>(spec, "has_k"), a.has_v = get<bool>(spec, "has_v");
  a.frequencies = keep_alive.vector(frequencies), a.pairs = int(frequencies.size());
  a.neox = get<bool>(rope, "neox"), a.attn_factor = get<float>(rope, "attn_factor");
  if (!query_scale_growth.is_none()) {
    a.query_scale_growth = nb::cast<float>(query_scale_growth[0]), a.query_scale_period = nb::cast<int>(query_scale_growth[1]);
  }
  a.qkv = keep_alive.matrix(part.attr("qkv"));
  require(a.kv_heads > 0 && a.heads > 0 && a.heads % a.kv_heads == 0, "the KV heads do not divide the heads");
  require(a.pairs > 0 && 2 * a.pairs <= a.head_dim, "RoPE does not fit the head size");
  require(a.window >= 0 && (!a.query_scale_growth || a.query_scale_period > 0), "a window or a period is not positive");
  const int64_t all_heads = int64_t(a.heads) * (1 + a.gated) + int64_t(a.kv_heads) * (a.has_k + a.has_v);
  require(a.qkv && a.qkv->rows == all_heads * a.head_dim, "Q, K and V do not fit the heads");
  a.bias = keep_alive.vector(part.attr("bias"), a.qkv->rows), a.sinks = keep_alive.vector(part.attr("sinks"), a.heads);
  a.norm = keep_alive.norm(part.attr("norm"), a.qkv->n_cols);
  a.q_norm = keep_alive.norm(part.attr("q_norm"), a.head_dim), a.k_norm = keep_alive.norm(part.attr("k_norm"), a.head_dim);
  if (const float epsilon = get<float>(spec, "value_epsilon"))
    a.v_norm = {keep_alive.vector(std::vector(a.head_dim, 1.0f)), epsilon};
  return a;
}

inline DeltaNet read_delta_net(KeepAlive& keep_alive, nb::handle part) {
  const nb::object spec = part.attr("spec");
  DeltaNet net{get<int>(spec, "key_heads"), get<int>(spec, "value_heads"), get<int>(spec, "head_dim"),
               get<int>(spec, "conv_kernel")};
  require(net.key_heads > 0 && net.value_heads > 0 && net.head_dim > 0 && net.head_dim % 8 == 0 && net.conv_kernel > 1,
          "a delta net's sizes are out of range");
  const Projection* qkv = keep_alive.matrix(part.attr("qkv"));
  require(
      qkv && qkv->rows == 2 * (int64_t(net.key_heads) + net.value_heads) * net.head_dim + 2 * int64_t(net.value_heads),
      "the projections do not fit the heads");
  net.convolution = keep_alive.vector(part.attr("convolution").attr("T"), int64_t(net.conv_kernel) * net.channels());
  net.ssm_a = keep_alive.vector(part.attr("ssm_a"), net.value_heads);
  net.dt_bias = keep_alive.vector(part.attr("dt_bias"), net.value_heads);
  net.out_norm = keep_alive.norm(part.attr("out_norm"), net.head_dim);
  require(net.convolution && net.ssm_a && net.dt_bias && net.out_norm.weight, "a delta net lacks a part");
  net.unit = {keep_alive.vector(std::vector(net.head_dim, 1 / std::sqrt(float(net.head_dim)))),
              net.out_norm.epsilon / net.head_dim};
  return net;
}

inline OutProj read_out_proj(KeepAlive& keep_alive, nb::handle part) {
  const Projection* p = keep_alive.matrix(part.attr("matrix"));
  require(p, "a branch ends in no matrix");
  return {p, keep_alive.vector(part.attr("bias"), int64_t(p->experts) * p->rows), keep_alive.norm(part.attr("norm"), p->rows)};
}

inline Router read_router(KeepAlive& keep_alive, nb::handle part) {
  const Projection* p = keep_alive.matrix(part.attr("matrix"));
  const int top_k = get<int>(part, "top_k");
  require(p && top_k > 0 && top_k <= p->rows, "the router has too few experts");
  return {p, keep_alive.norm(part.attr("norm"), p->n_cols), top_k, get<float>(part, "logit_scale"),
          keep_alive.vector(part.attr("bias"), p->rows), keep_alive.vector(part.attr("scales"), p->rows)};
}

inline Activation activation_of(const std::string& name) {
  require(name == "silu" || name == "gelu" || name == "swiglu_oai", "the activation is unknown");
  return name == "silu" ? Activation::kSilu : name == "gelu" ? Activation::kGelu : Activation::kSwigluOai;
}

inline Glu read_glu(KeepAlive& keep_alive, nb::handle mlp) {
  const Projection *p = keep_alive.matrix(mlp.attr("gate_up")), *share = keep_alive.matrix(mlp.attr("shared_expert_gate"));
  require(p && p->matrices.size() == 2 && p->matrices[0].rows == p->matrices[1].rows, "gate and up differ in shape");
  require(!share || (share->rows == 1 && share->n_cols == p->n_cols && mlp.attr("router").is_none()),
          "a shared expert's gate does not fit");
  return {p, share, keep_alive.norm(mlp.attr("norm"), p->n_cols), activation_of(get<std::string>(mlp, "activation")),
          keep_alive.vector(mlp.attr("bias"), int64_t(p->experts) * p->rows)};
}

// A part, ready for any number of operations.
template <class Part> class Bound {
 public:
  Bound(nb::handle given, Part (*read)(KeepAlive&, nb::handle)) {
    const auto both = std::make_shared<std::pair<KeepAlive, Part>>();
    both->second = read(both->first, given);
    device_ = both->first.device;
    part_ = {both, &both->second};
  }

  const std::shared_ptr<const Part>& part() const { return part_; }

 protected:
  std::shared_ptr<Device> device_;
  std::shared_ptr<const Part> part_;
};

}  // namespace md
