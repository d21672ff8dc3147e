// Reads the dataclasses of layers.py into the structs of ops.h, and checks every size.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "packed_matrix.h"

namespace md {

// Owns the memory that a struct of ops.h points into. It holds no Python object, so any thread may free it.
class KeepAlive {
 public:
  std::shared_ptr<Device> device;

  const Projection* matrix(nb::handle object) {
    if (object.is_none()) return nullptr;
    const PackedMatrix& packed = nb::cast<const PackedMatrix&>(object);
    device = packed.device;
    kept_.push_back(packed.projection);
    return packed.projection.get();
  }

  const float* vector(nb::handle array, int64_t size) {
    if (array.is_none()) return nullptr;
    mx::array dense = mx::contiguous(nb::cast<mx::array>(array), false, mx::Device::cpu);
    require(dense.dtype() == mx::float32 && int64_t(dense.size()) == size, "a vector has the wrong size");
    dense.eval();
    kept_.push_back(dense.data_shared_ptr());
    return dense.data<float>();
  }

  const float* vector(std::vector<float> values) {
    const auto shared = std::make_shared<std::vector<float>>(std::move(values));
    kept_.push_back(shared);
    return shared->data();
  }

  Norm norm(nb::handle norm, int size) {
    return norm.is_none() ? Norm{} : Norm{vector(norm.attr("weight"), size), nb::cast<float>(norm.attr("epsilon"))};
  }

 private:
  std::vector<std::shared_ptr<const void>> kept_;
};

template <class T> T get(nb::handle object, const char* name) {
  const nb::object value = object.attr(name);
  return value.is_none() ? T{} : nb::cast<T>(value);
}

inline Attention read_attention(KeepAlive& owner, nb::handle attn) {
  const nb::object spec = attn.attr("spec"), rope = spec.attr("rope"), q_scale = spec.attr("query_scale_by_position");
  const auto frequencies = get<std::vector<float>>(rope, "frequencies");
  Attention a{};
  a.heads = get<int>(spec, "heads"), a.kv_heads = get<int>(spec, "kv_heads"), a.head_dim = get<int>(spec, "head_dim");
  a.scale = get<float>(spec, "scale"), a.window = get<int>(spec, "window"), a.gated = get<bool>(spec, "gated");
  a.has_k = get<bool>(spec, "has_k"), a.has_v = get<bool>(spec, "has_v");
  a.frequencies = owner.vector(frequencies), a.pairs = int(frequencies.size());
  a.neox = get<bool>(rope, "neox"), a.attn_factor = get<float>(rope, "attn_factor");
  a.position_offset = get<int>(rope, "position_offset");
  if (!q_scale.is_none()) {
    a.q_scale_growth = nb::cast<float>(q_scale[0]), a.q_scale_period = nb::cast<int>(q_scale[1]);
  }
  a.qkv = owner.matrix(attn.attr("qkv"));
  require(a.kv_heads > 0 && a.heads > 0 && a.heads % a.kv_heads == 0, "the KV heads do not divide the heads");
  require(a.pairs > 0 && 2 * a.pairs <= a.head_dim, "RoPE does not fit the head size");
  require(a.window >= 0 && (!a.q_scale_growth || a.q_scale_period > 0), "a window or a period is not positive");
  const int64_t all_heads = int64_t(a.heads) * (1 + a.gated) + int64_t(a.kv_heads) * (a.has_k + a.has_v);
  require(a.qkv && a.qkv->rows == all_heads * a.head_dim, "Q, K and V do not fit the heads");
  a.bias = owner.vector(attn.attr("bias"), a.qkv->rows), a.sinks = owner.vector(attn.attr("sinks"), a.heads);
  a.norm = owner.norm(attn.attr("norm"), a.qkv->n_cols);
  a.q_norm = owner.norm(attn.attr("q_norm"), a.head_dim), a.k_norm = owner.norm(attn.attr("k_norm"), a.head_dim);
  if (const float epsilon = get<float>(spec, "value_epsilon"))
    a.v_norm = {owner.vector(std::vector(a.head_dim, 1.0f)), epsilon};
  return a;
}

inline DeltaNet read_delta_net(KeepAlive& owner, nb::handle layer) {
  const nb::object spec = layer.attr("spec");
  DeltaNet net{get<int>(spec, "key_heads"), get<int>(spec, "value_heads"), get<int>(spec, "head_dim"),
               get<int>(spec, "conv_kernel")};
  require(net.key_heads > 0 && net.value_heads > 0 && net.head_dim > 0 && net.head_dim % 8 == 0 && net.conv_kernel > 1,
          "a DeltaNet layer's sizes are out of range");
  const Projection* qkv = owner.matrix(layer.attr("qkv"));
  require(qkv && qkv->rows == 2 * (int64_t(net.key_heads) + net.value_heads) * net.head_dim +
                                  2 * int64_t(net.value_heads), "the projections do not fit the heads");
  net.convolution = owner.vector(layer.attr("convolution").attr("T"), int64_t(net.conv_kernel) * net.channels());
  net.ssm_a = owner.vector(layer.attr("ssm_a"), net.value_heads);
  net.dt_bias = owner.vector(layer.attr("dt_bias"), net.value_heads);
  net.out_norm = owner.norm(layer.attr("out_norm"), net.head_dim);
  require(net.convolution && net.ssm_a && net.dt_bias && net.out_norm.weight, "a DeltaNet layer lacks a tensor");
  net.l2_norm = {owner.vector(std::vector(net.head_dim, 1 / std::sqrt(float(net.head_dim)))),
              net.out_norm.epsilon / net.head_dim};
  return net;
}

inline OutProj read_out_proj(KeepAlive& owner, nb::handle proj) {
  const Projection* p = owner.matrix(proj.attr("matrix"));
  require(p, "an output projection has no matrix");
  return {p, owner.vector(proj.attr("bias"), int64_t(p->experts) * p->rows), owner.norm(proj.attr("norm"), p->rows)};
}

inline Router read_router(KeepAlive& owner, nb::handle router) {
  const Projection* p = owner.matrix(router.attr("matrix"));
  const int top_k = get<int>(router, "top_k");
  require(p && top_k > 0 && top_k <= p->rows, "the router has too few experts");
  return {p, owner.norm(router.attr("norm"), p->n_cols), top_k, get<float>(router, "logit_scale"),
          owner.vector(router.attr("bias"), p->rows), owner.vector(router.attr("scales"), p->rows)};
}

inline Activation activation_of(const std::string& name) {
  require(name == "silu" || name == "gelu" || name == "swiglu_oai", "the activation is unknown");
  return name == "silu" ? Activation::kSilu : name == "gelu" ? Activation::kGelu : Activation::kSwigluOai;
}

inline Glu read_glu(KeepAlive& owner, nb::handle mlp) {
  const Projection *p = owner.matrix(mlp.attr("gate_up")), *gate = owner.matrix(mlp.attr("shared_expert_gate"));
  require(p && p->matrices.size() == 2 && p->matrices[0].rows == p->matrices[1].rows, "gate and up differ in shape");
  require(!gate || (gate->rows == 1 && gate->n_cols == p->n_cols && mlp.attr("router").is_none()),
          "a shared expert's gate does not fit");
  return {p, gate, owner.norm(mlp.attr("norm"), p->n_cols), activation_of(get<std::string>(mlp, "activation")),
          owner.vector(mlp.attr("bias"), int64_t(p->experts) * p->rows)};
}

// A struct of ops.h that was read once from its dataclass, and that keeps its weights alive.
template <class Params> class Bound {
 public:
  Bound(nb::handle source, Params (*read)(KeepAlive&, nb::handle)) {
    const auto storage = std::make_shared<std::pair<KeepAlive, Params>>();
    storage->second = read(storage->first, source);
    device_ = storage->first.device;
    params_ = {storage, &storage->second};
  }

  const std::shared_ptr<const Params>& params() const { return params_; }

 protected:
  std::shared_ptr<Device> device_;
  std::shared_ptr<const Params> params_;
};

}  // namespace md
