// One simdgroup multiplies ROWS rows of blocks by one token. Its lanes stride over the row's blocks.
// A lane loads its activations once and keeps them in registers for all the rows, and there is one
// simd_sum for each row. No threadgroup memory and no barrier is used.

#define MD_UNROLL _Pragma("clang loop unroll(full)")

template <int ROWS>
struct MdRows {
  const device uchar* at[ROWS];
};

template <int TYPE, int WIDTH>
inline const device uchar* md_row(const device ushort* weights, uint row) {
  return (const device uchar*)weights + size_t(row) * (WIDTH / MdBlock<TYPE>::VALUES * MdBlock<TYPE>::BYTES);
}

inline float4 md_four(const device float* p) {
  return *(const device float4*)p;
}

inline float4 md_four(const device half* p) {
  return float4(*(const device half4*)p);
}

// Every lane gets all ROWS results. With NORMED, x is RMS-normalised and multiplied by `norm` on the way:
// the lanes see each activation exactly once, so the sum of squares comes with the same loads.
template <int TYPE, int WIDTH, int ROWS, bool NORMED, typename X>
inline void md_matvec(
    const thread MdRows<ROWS>& rows,
    const device X* x,
    const device float* norm,
    float epsilon,
    uint lane,
    thread float* sums) {
  typedef MdBlock<TYPE> Block;
  const uint part = lane % Block::LANES;
  float squares = 0.0f;
  MD_UNROLL for (int row = 0; row < ROWS; row++) {
    sums[row] = 0.0f;
  }

  for (uint b = lane / Block::LANES; b < uint(WIDTH / Block::VALUES); b += 32 / Block::LANES) {
    // Odd weights stay in the high byte of their word, so odd activations are divided by 256 instead.
    float4 even[Block::RUNS];
    float4 odd[Block::RUNS];
    float total[Block::RUNS];
    MD_UNROLL for (int r = 0; r < Block::RUNS; r++) {
      const uint at = b * Block::VALUES + Block::start(part, r);
      float4 first = md_four(x + at);
      float4 second = md_four(x + at + 4);
      if (NORMED) {
        squares += dot(first, first) + dot(second, second);
        first *= md_four(norm + at);
        second *= md_four(norm + at + 4);
      }
      even[r] = float4(first.x, first.z, second.x, second.z);
      odd[r] = float4(first.y, first.w, second.y, second.w) * (1.0f / 256.0f);
      total[r] = dot(first + second, float4(1.0f));
    }

    MD_UNROLL for (int row = 0; row < ROWS; row++) {
      MD_UNROLL for (int r = 0; r < Block::RUNS; r++) {
        const MdRun run = Block::run(rows.at[row] + b * Block::BYTES, part, r);
        const float products =
            dot(float4(run.bytes & ushort4(0x00ff)), even[r]) + dot(float4(run.bytes & ushort4(0xff00)), odd[r]);
        sums[row] += run.scale * products - run.offset * total[r];
      }
    }
  }

  const float scale = NORMED ? metal::precise::rsqrt(simd_sum(squares) / float(WIDTH) + epsilon) : 1.0f;
  MD_UNROLL for (int row = 0; row < ROWS; row++) {
    sums[row] = simd_sum(sums[row]) * scale;
  }
}
