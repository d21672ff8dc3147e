// One simdgroup multiplies ROWS rows of blocks by TOKENS tokens. Its lanes stride over the row's blocks.
// A lane loads each activation once for all the rows, and unpacks each weight once for all the tokens. There is one
// simd_sum for each result, and no threadgroup memory or barrier.
//
// A result's order of summation depends on neither ROWS nor TOKENS, so it is batch-invariant.

template <int ROWS>
struct MdRows {
  const device uchar* at[ROWS];
};

inline float4 md_four(const device float* p) {
  return *(const device float4*)p;
}

inline float4 md_four(const device half* p) {
  return float4(*(const device half4*)p);
}

inline float md_add_dot(float sum, float4 a, float4 b) {
  return metal::fma(a.w, b.w, metal::fma(a.z, b.z, metal::fma(a.y, b.y, metal::fma(a.x, b.x, sum))));
}

inline float md_dot(float4 a, float4 b) {
  return metal::fma(a.w, b.w, metal::fma(a.z, b.z, metal::fma(a.y, b.y, a.x * b.x)));
}

// Every lane gets all the results, as sums[t * ROWS + row], for the tokens from `token` on, clamped to `last`.
// With FUSE_NORM, the RMSNorm of x, with the weights `norm`, is fused in: the lanes see each activation exactly once,
// so the sum of squares comes with the same loads.
template <int TYPE, int N_COLS, int ROWS, int TOKENS, bool FUSE_NORM, typename X>
inline void md_matvec(
    const thread MdRows<ROWS>& rows,
    const device X* x,
    uint token,
    uint last,
    const device float* norm,
    float epsilon,
    uint lane,
    thread float* sums) {
  typedef MdBlock<TYPE> Block;
  const uint part = lane % Block::LANES;
  float squares[TOKENS];
  MD_UNROLL for (int t = 0; t < TOKENS; t++) {
    squares[t] = 0.0f;
  }
  MD_UNROLL for (int i = 0; i < TOKENS * ROWS; i++) {
    sums[i] = 0.0f;
  }

  for (uint b = lane / Block::LANES; b < uint(N_COLS / Block::VALUES); b += 32 / Block::LANES) {
    // In units of the block's d and dmin, which are applied once, at the end.
    float scaled[TOKENS * ROWS];
    float offsets[TOKENS * ROWS];
    MD_UNROLL for (int r = 0; r < Block::CHUNKS; r++) {
      const uint at = b * Block::VALUES + Block::start(part, r);
      float4 even[TOKENS];
      float4 odd[TOKENS];
      float total[TOKENS];
      MD_UNROLL for (int t = 0; t < TOKENS; t++) {
        const device X* x_chunk = x + min(token + uint(t), last) * uint(N_COLS) + at;
        float4 first = md_four(x_chunk);
        float4 second = md_four(x_chunk + 4);
        if (FUSE_NORM) {
          squares[t] = md_add_dot(md_add_dot(squares[t], first, first), second, second);
          first *= md_four(norm + at);
          second *= md_four(norm + at + 4);
        }
        even[t] = float4(first.x, first.z, second.x, second.z);
        odd[t] = float4(first.y, first.w, second.y, second.w);
        const float4 pairs = first + second;
        total[t] = (pairs.x + pairs.y) + (pairs.z + pairs.w);
      }

      MD_UNROLL for (int row = 0; row < ROWS; row++) {
        const MdChunk chunk = Block::chunk(rows.at[row] + b * Block::BYTES, part, r);
        // Odd weights stay in the high byte of their word, so their products are divided by 256 instead.
        const float4 low = float4(chunk.bytes & ushort4(0x00ff));
        const float4 high = float4(chunk.bytes & ushort4(0xff00));
        MD_UNROLL for (int t = 0; t < TOKENS; t++) {
          const int i = t * ROWS + row;
          const float products = metal::fma(md_dot(high, odd[t]), 1.0f / 256.0f, md_dot(low, even[t]));
          scaled[i] = r == 0 ? chunk.scale * products : metal::fma(chunk.scale, products, scaled[i]);
          offsets[i] = r == 0 ? chunk.offset * total[t] : metal::fma(chunk.offset, total[t], offsets[i]);
        }
      }
    }

    MD_UNROLL for (int row = 0; row < ROWS; row++) {
      const float d = Block::d(rows.at[row] + b * Block::BYTES);
      const float dmin = Block::dmin(rows.at[row] + b * Block::BYTES);
      MD_UNROLL for (int t = 0; t < TOKENS; t++) {
        const int i = t * ROWS + row;
        sums[i] = metal::fma(d, scaled[i], metal::fma(-dmin, offsets[i], sums[i]));
      }
    }
  }

  MD_UNROLL for (int t = 0; t < TOKENS; t++) {
    const float scale = FUSE_NORM ? metal::precise::rsqrt(simd_sum(squares[t]) / float(N_COLS) + epsilon) : 1.0f;
    MD_UNROLL for (int row = 0; row < ROWS; row++) {
      sums[t * ROWS + row] = simd_sum(sums[t * ROWS + row]) * scale;
    }
  }
}
