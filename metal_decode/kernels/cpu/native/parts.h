// The dataclasses of layers.py, read once into the structs of ops.h. Every size is checked on the way.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "strips.h"

namespace md {

// What some parts point into. It holds nothing of Python's, so any thread may drop it.
class Owner {
 public:
  std::shared_ptr<Device> device;

  const Projection* matrix(nb::handle strips) {
    if (strips.is_none()) return nullptr;
    const Strips& own = nb::cast<const Strips&>(strips);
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

inline Attention read_attention(Owner& owner, nb::handle part) {
  const nb::object spec = part.attr("spec"), rope = spec.attr("rope"), temperature = spec.attr("temperature");
  const auto frequencies = get<std::vector<float>>(rope, "frequencies");
  const size_t projects = get<std::string>(spec, "projects").size();
  Attention a{};
  a.heads = get<int>(spec, "heads"), a.kv_heads = get<int>(spec, "kv_heads"), a.head_size = get<int>(spec, "head_size");
  a.scale = get<float>(spec, "scale"), a.window = get<int>(spec, "window"), a.gated = get<bool>(spec, "gated");
  a.has_keys = projects > 1, a.has_values = projects > 2;
  a.frequencies = owner.vector(frequencies), a.pairs = int(frequencies.size());
  a.halves = get<bool>(rope, "halves"), a.gain = get<float>(rope, "gain");
  if (!temperature.is_none()) {
    a.temperature = nb::cast<float>(temperature[0]), a.temperature_period = nb::cast<int>(temperature[1]);
  }
  a.qkv = owner.matrix(part.attr("qkv"));
  require(a.kv_heads > 0 && a.heads > 0 && a.heads % a.kv_heads == 0, "the KV heads do not divide the heads");
  require(a.pairs > 0 && 2 * a.pairs <= a.head_size, "RoPE does not fit the head size");
  require(a.window >= 0 && (!a.temperature || a.temperature_period > 0), "a window or a period is not positive");
  const int64_t all_heads = int64_t(a.heads) * (1 + a.gated) + int64_t(a.kv_heads) * (a.has_keys + a.has_values);
  require(a.qkv && a.qkv->rows == all_heads * a.head_size, "Q, K and V do not fit the heads");
  a.bias = owner.vector(part.attr("bias"), a.qkv->rows), a.sinks = owner.vector(part.attr("sinks"), a.heads);
  a.norm = owner.norm(part.attr("norm"), a.qkv->width);
  a.q_norm = owner.norm(part.attr("q_norm"), a.head_size), a.k_norm = owner.norm(part.attr("k_norm"), a.head_size);
  if (const float epsilon = get<float>(spec, "value_epsilon"))
    a.v_norm = {owner.vector(std::vector(a.head_size, 1.0f)), epsilon};
  return a;
}

inline DeltaNet read_delta_net(Owner& owner, nb::handle part) {
  const nb::object spec = part.attr("spec");
  DeltaNet net{get<int>(spec, "key_heads"), get<int>(spec, "value_heads"), get<int>(spec, "head_size"),
               get<int>(spec, "taps")};
  require(net.key_heads > 0 && net.value_heads > 0 && net.head_size > 0 && net.head_size % 8 == 0 && net.taps > 1,
          "a delta net's sizes are out of range");
  const Projection* qkv = owner.matrix(part.attr("qkv"));
  require(
      qkv && qkv->rows == 2 * (int64_t(net.key_heads) + net.value_heads) * net.head_size + 2 * int64_t(net.value_heads),
      "the projections do not fit the heads");
  net.convolution = owner.vector(part.attr("convolution").attr("T"), int64_t(net.taps) * net.channels());
  net.rates = owner.vector(part.attr("rates"), net.value_heads);
  net.rate_bias = owner.vector(part.attr("rate_bias"), net.value_heads);
  net.out_norm = owner.norm(part.attr("out_norm"), net.head_size);
  require(net.convolution && net.rates && net.rate_bias && net.out_norm.weight, "a delta net lacks a part");
  net.unit = {owner.vector(std::vector(net.head_size, 1 / std::sqrt(float(net.head_size)))),
              net.out_norm.epsilon / net.head_size};
  return net;
}

inline End read_end(Owner& owner, nb::handle part) {
  const Projection* p = owner.matrix(part.attr("matrix"));
  require(p, "a branch ends in no matrix");
  return {p, owner.vector(part.attr("bias"), int64_t(p->experts) * p->rows), owner.norm(part.attr("norm"), p->rows)};
}

inline Router read_router(Owner& owner, nb::handle part) {
  const Projection* p = owner.matrix(part.attr("matrix"));
  const int used = get<int>(part, "used");
  require(p && used > 0 && used <= p->rows, "the router has too few experts");
  return {p, owner.norm(part.attr("norm"), p->width), used, get<float>(part, "gain"),
          owner.vector(part.attr("bias"), p->rows), owner.vector(part.attr("scales"), p->rows)};
}

inline Activation activation_of(const std::string& name) {
  require(name == "silu" || name == "gelu" || name == "clipped", "the activation is unknown");
  return name == "silu" ? Activation::kSilu : name == "gelu" ? Activation::kGelu : Activation::kClipped;
}

inline Glu read_glu(Owner& owner, nb::handle ffn) {
  const Projection *p = owner.matrix(ffn.attr("gate_up")), *share = owner.matrix(ffn.attr("share"));
  require(p && p->matrices.size() == 2 && p->matrices[0].rows == p->matrices[1].rows, "gate and up differ in shape");
  require(!share || (share->rows == 1 && share->width == p->width && ffn.attr("router").is_none()),
          "a share does not fit");
  return {p, share, owner.norm(ffn.attr("norm"), p->width), activation_of(get<std::string>(ffn, "activation")),
          owner.vector(ffn.attr("bias"), int64_t(p->experts) * p->rows)};
}

// A part, ready for any number of operations.
template <class Part> class Bound {
 public:
  Bound(nb::handle given, Part (*read)(Owner&, nb::handle)) {
    const auto both = std::make_shared<std::pair<Owner, Part>>();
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
