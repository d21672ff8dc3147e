// One simdgroup multiplies ROWS rows of blocks by TOKENS tokens. Its lanes stride over the row's blocks.
// A lane loads each activation once for all the rows, and dequantizes each weight once for all the tokens. There is
// one simd_sum for each result, and no threadgroup memory or barrier.
//
// A result's order of summation depends on neither ROWS nor TOKENS, so it is batch-invariant. The kernels are
// compiled with safe math, which keeps that order, and every fma is written out.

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

// How a matvec applies the RMSNorm of its input. Both ways compute (weights . (x * norm weights)) / rms(x), to the bit.
//   MD_FUSED_NORM  `norm` has the norm's weights. The lanes see each activation once, so they also sum its squares.
//   MD_SPLIT_NORM  rms_norm.metal has multiplied x by the weights, and norm[4 * token] is that token's 1 / rms(x).
enum { MD_NO_NORM, MD_FUSED_NORM, MD_SPLIT_NORM };

inline float md_add_squares(float sum, float4 first, float4 second) {
  return md_add_dot(md_add_dot(sum, first, first), second, second);
}

inline float md_inverse_rms(float lane_squares, int n_cols, float epsilon) {
  return metal::precise::rsqrt(metal::fma(simd_sum(lane_squares), 1.0f / float(n_cols), epsilon));
}

// The 1 / rms(x) that md_matvec computes for a matrix of TYPE. Its lanes add the same squares in the same order.
template <int TYPE, int N_COLS, typename X>
inline float md_inverse_rms_for(const device X* x, float epsilon, uint lane) {
  typedef MdBlock<TYPE> Block;
  float squares = 0.0f;
  for (uint b = lane / Block::LANES; b < uint(N_COLS / Block::VALUES); b += 32 / Block::LANES) {
    MD_UNROLL for (uint r = 0; r < uint(Block::CHUNKS); r++) {
      const device X* chunk = x + b * Block::VALUES + Block::start(lane % Block::LANES, r);
      squares = md_add_squares(squares, md_four(chunk), md_four(chunk + 4));
    }
  }
  return md_inverse_rms(squares, N_COLS, epsilon);
}

// One lane's share of the results, as sums[t * ROWS + row], for the tokens from `token` on, clamped to `last`.
// `lanes` lanes share the rows. With MD_FUSED_NORM, squares[t] is the lane's share of a token's sum of squares.
template <int TYPE, int N_COLS, int ROWS, int TOKENS, int NORM, bool SUBNORMAL, typename X>
inline void md_lane_sums(
    const thread MdRows<ROWS>& rows,
    const device X* x,
    uint token,
    uint last,
    const device float* norm,
    uint lane,
    uint lanes,
    thread float* sums,
    thread float* squares) {
  typedef MdBlock<TYPE> Block;
  const uint part = lane % Block::LANES;
  MD_UNROLL for (int t = 0; t < TOKENS; t++) {
    squares[t] = 0.0f;
  }
  MD_UNROLL for (int i = 0; i < TOKENS * ROWS; i++) {
    sums[i] = 0.0f;
  }

  for (uint b = lane / Block::LANES; b < uint(N_COLS / Block::VALUES); b += lanes / Block::LANES) {
    MD_UNROLL for (uint r = 0; r < uint(Block::CHUNKS); r++) {
      float4 first_weights[ROWS];
      float4 second_weights[ROWS];
      MD_UNROLL for (int row = 0; row < ROWS; row++) {
        const MdWeights chunk = Block::weights(rows.at[row] + b * Block::BYTES, part, r, SUBNORMAL);
        first_weights[row] = chunk.first;
        second_weights[row] = chunk.second;
      }

      const uint at = b * Block::VALUES + Block::start(part, r);
      MD_UNROLL for (int t = 0; t < TOKENS; t++) {
        const device X* x_chunk = x + min(token + uint(t), last) * uint(N_COLS) + at;
        float4 first = md_four(x_chunk);
        float4 second = md_four(x_chunk + 4);
        if (NORM == MD_FUSED_NORM) {
          squares[t] = md_add_squares(squares[t], first, second);
          first *= md_four(norm + at);
          second *= md_four(norm + at + 4);
        }
        MD_UNROLL for (int row = 0; row < ROWS; row++) {
          const int i = t * ROWS + row;
          sums[i] = md_add_dot(md_add_dot(sums[i], first_weights[row], first), second_weights[row], second);
        }
      }
    }
  }
}

// The same on a whole simdgroup. Every lane gets all the results.
template <int TYPE, int N_COLS, int ROWS, int TOKENS, int NORM, bool SUBNORMAL, typename X>
inline void md_matvec(
    const thread MdRows<ROWS>& rows,
    const device X* x,
    uint token,
    uint last,
    const device float* norm,
    float epsilon,
    uint lane,
    thread float* sums) {
  float squares[TOKENS];
  md_lane_sums<TYPE, N_COLS, ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, last, norm, lane, 32, sums, squares);
  MD_UNROLL for (int t = 0; t < TOKENS; t++) {
    const float scale = NORM == MD_FUSED_NORM ? md_inverse_rms(squares[t], N_COLS, epsilon)
        : NORM == MD_SPLIT_NORM               ? norm[4 * min(token + uint(t), last)]
                                              : 1.0f;
    MD_UNROLL for (int row = 0; row < ROWS; row++) {
      sums[t * ROWS + row] = simd_sum(sums[t * ROWS + row]) * scale;
    }
  }
}
