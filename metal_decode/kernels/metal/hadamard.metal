// The orthonormal Hadamard rotation of a q8_0 KV cache, over 32 values: one in each lane of a whole simdgroup.
inline float md_hadamard(float x, uint lane) {
  MD_UNROLL for (uint step = 1; step < 32; step *= 2) {
    const float other = simd_shuffle_xor(x, ushort(step));
    x = (lane & step) == 0 ? x + other : other - x;
  }
  return x * 0.17677669f;
}
