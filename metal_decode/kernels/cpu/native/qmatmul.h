// Quantized matrix multiplication: up to kStreams strips of rows times any number of tokens.
//
// Four activations are broadcast against four weights of each of 16 rows, so no sum crosses SIMD lanes. A panel of
// weights is read from memory once, and is multiplied by every token before the next panel is read.
#pragma once

#include "dot.h"
#include "quants.h"

namespace md {
namespace {

// The partial sums of this many tokens fill half of the registers. Eight tokens already keep the multipliers busy.
constexpr int kTokensAtOnce = kRegisters / 2 / kParts < 8 ? kRegisters / 2 / kParts : 8;

using Sums = F32xN[kParts];  // One token's sums for the 16 rows of a strip.

template <class D, class Block>
MD_INLINE void unpack_multipliers(const Block& block, typename D::Multiplier (*out)[kParts]) {
  MD_UNROLL for (int h = 0; h < kParts; h++) {
    MD_UNROLL for (int sub = 0; sub < kPanel / Block::kSubBlock; sub++) {
      out[sub][h] = D::multiplier(block.multipliers(sub, h), sub % 4);
    }
  }
  compiler_barrier();
}

// A block with its bit fields extracted in advance, for use by many tokens. The values are unchanged. Types with the
// same three parameters share the code that multiplies it.
template <int Groups, int SubBlock, int Bits> struct Unpacked {
  using D = Dot<Bits>;
  static constexpr int kGroups = Groups, kSubBlock = SubBlock, kBits = Bits, kSubBlocks = kGroups * kGroup / kSubBlock;
  decltype(D::prepare(U8xN{})) weights[kGroups][8][kParts];
  typename D::Multiplier multipliers[kSubBlocks][kParts];
  Sums minimums[kSubBlocks], scales, minimum_scales;

  template <class Block> MD_METHOD void unpack(const Block& block) {
    if constexpr (kGroups > 1) unpack_multipliers<D>(block, multipliers);
    MD_KEEP_LOOP for (int g = 0; g < kGroups; g++) {
      MD_UNROLL for (int q = 0; q < 8; q++) {
        MD_UNROLL for (int h = 0; h < kParts; h++) weights[g][q][h] = D::prepare(block.quad(g, q, h));
      }
    }
    MD_UNROLL for (int h = 0; h < kParts; h++) {
      MD_UNROLL for (int sub = 0; sub < (kBits < 8 ? kSubBlocks : 0); sub++) minimums[sub][h] = block.minimum(sub, h);
      scales[h] = block.scale(h);
      if constexpr (kGroups > 1) minimum_scales[h] = block.minimum_scale(h);
    }
  }
  MD_METHOD F32xN minimum(int sub, int h) const { return minimums[sub][h]; }
  MD_METHOD F32xN scale(int h) const { return scales[h]; }
  MD_METHOD F32xN minimum_scale(int h) const { return minimum_scales[h]; }
};

template <class Block> constexpr bool kIsUnpacked = requires(Block block) { block.weights; };

// Adds group `g` of the block, times the activations' group `x_group`, to each token's sums. In a block of several
// groups, the sums still lack the block's float scales and its minimums, which `finish_block` applies once.
template <class D, int Tokens, class Block>
MD_INLINE void add_group(const Block& block, int g, const typename D::Multiplier (*multipliers)[kParts],
                         const Q8Activations* x, int x_group, Sums* sums) {
  // A run is as many quads as share a multiplier and fit in one partial sum.
  constexpr int kRun = D::kMaxQuads < Block::kSubBlock / 4 ? D::kMaxQuads : Block::kSubBlock / 4;
  typename D::Partial partials[Tokens][kParts];
  typename D::Total totals[Tokens][kParts];
  MD_UNROLL for (int q = 0; q < 8; q++) {
    decltype(D::prepare(U8xN{})) weights[kParts];
    MD_UNROLL for (int h = 0; h < kParts; h++) {
      if constexpr (kIsUnpacked<Block>) weights[h] = block.weights[g][q][h];
      else weights[h] = D::prepare(block.quad(g, q, h));
    }
    MD_UNROLL for (int t = 0; t < Tokens; t++) {
      const I8xN four = I8xN(splat(load<uint32_t>(x[t].quants + x_group * kGroup + 4 * q)));
      MD_UNROLL for (int h = 0; h < kParts; h++) {
        auto& partial = partials[t][h];
        if (q % kRun == 0) partial = D::start(weights[h], four, x[t], x_group);
        else if constexpr (kRun > 1) D::add(partial, weights[h], four);
        if (q % kRun < kRun - 1) continue;
        const int sub = g * (kGroup / Block::kSubBlock) + 4 * q / Block::kSubBlock;
        const auto by = Block::kGroups > 1 ? multipliers[sub][h] : D::one();
        totals[t][h] = q < kRun ? D::scale(partial, by) : D::scale_add(partial, by, totals[t][h]);
        pin(totals[t][h]);
      }
    }
  }
  MD_UNROLL for (int t = 0; t < Tokens; t++) {
    MD_UNROLL for (int h = 0; h < kParts; h++) {
      F32xN scale = splat(x[t].scales[x_group]);
      if constexpr (Block::kGroups == 1) scale *= block.scale(h);
      F32xN sum = multiply_add(D::rounded(totals[t][h]), scale, sums[t][h]);
      if constexpr (Block::kGroups == 1 && Block::kBits < 8)
        sum = multiply_add(-block.minimum(0, h), splat(x[t].sums[x_group]), sum);
      pin(sum);
      sums[t][h] = sum;
    }
  }
}

template <int Tokens, class Block>
MD_INLINE void finish_block(const Block& block, const Q8Activations* x, const Sums* sums, Sums* out) {
  Sums minimums[Tokens] = {};
  if constexpr (Block::kBits < 8) {
    MD_UNROLL for (int sub = 0; sub < kPanel / Block::kSubBlock; sub++) {
      Sums minimum;
      MD_UNROLL for (int h = 0; h < kParts; h++) minimum[h] = block.minimum(sub, h);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        const F32xN sum = splat((Block::kSubBlock == kGroup ? x[t].sums : x[t].half_sums)[sub]);
        MD_UNROLL for (int h = 0; h < kParts; h++) {
          minimums[t][h] = multiply_add(minimum[h], sum, minimums[t][h]);
          pin(minimums[t][h]);
        }
      }
    }
  }
  MD_UNROLL for (int h = 0; h < kParts; h++) {
    const F32xN scale = block.scale(h), minimum_scale = -block.minimum_scale(h);
    MD_UNROLL for (int t = 0; t < Tokens; t++)
      out[t][h] += multiply_add(scale, sums[t][h], minimum_scale * minimums[t][h]);
  }
}

// Decoding spends its time here. It accumulates a panel of `groups` groups for each strip. The strips take turns group
// by group, so that all their streams are in flight at once. `out` has `stride` sums for each strip.
template <int Tokens, class Block, int PrefetchDistance>
MD_NOINLINE void add_panels(const Strips& strips, int groups, const Q8Activations* __restrict x, Sums* __restrict out,
                            size_t stride) {
  using D = Dot<Block::kBits>;
  constexpr int kGroupBytes = sizeof(Block) / Block::kGroups;
  const int count = strips.count;
  const uint8_t* first = strips.first;
  const size_t apart = strips.stride;
  const auto blocks = [=](int s) { return reinterpret_cast<const Block*>(first + s * apart); };
  typename D::Multiplier multipliers[kStreams][kPanel / Block::kSubBlock][kParts];
  Sums sums[kStreams][Tokens];
  if constexpr (Block::kGroups > 1) {
    MD_KEEP_LOOP for (int s = 0; s < count; s++) {
      // The hardware prefetcher follows a stream only if its lines are touched in order.
      if constexpr (PrefetchDistance == 0) prefetch<offsetof(Block, quads)>(blocks(s), 0);
      unpack_multipliers<D>(*blocks(s), multipliers[s]);
      MD_UNROLL for (int i = 0; i < Tokens * kParts; i++) sums[s][i / kParts][i % kParts] = F32xN{};
    }
  }
  MD_KEEP_LOOP for (int g = 0; g < groups; g++) {
    MD_KEEP_LOOP for (int s = 0; s < count; s++) {
      if constexpr (PrefetchDistance > 0) prefetch<kGroupBytes>(blocks(s), g * kGroupBytes + PrefetchDistance);
      if constexpr (Block::kGroups > 1) add_group<D, Tokens>(*blocks(s), g, multipliers[s], x, g, sums[s]);
      else add_group<D, Tokens>(blocks(s)[g], 0, nullptr, x, g, out + s * stride);
      compiler_barrier();
    }
  }
  if constexpr (Block::kGroups > 1) {
    MD_KEEP_LOOP for (int s = 0; s < count; s++) finish_block<Tokens>(*blocks(s), x, sums[s], out + s * stride);
  }
}

// Prefill spends its time here. It accumulates one strip's unpacked panel, and prefetches later tokens' activations.
template <class Block>
MD_NOINLINE void add_unpacked_panel(const Block* __restrict blocks, int groups, const Q8Activations* __restrict x,
                                    Sums* __restrict out) {
  constexpr int kTokens = kTokensAtOnce, kBytes = kTokens * sizeof *x / 8;
  Sums sums[kTokens] = {};
  if (Block::kGroups == 1) memcpy(sums, out, sizeof sums);
  MD_KEEP_LOOP for (int g = 0; g < groups; g++) {
    prefetch<kBytes>(x + 2 * kTokens, g * kBytes);
    const Block& block = blocks[Block::kGroups > 1 ? 0 : g];
    add_group<typename Block::D, kTokens>(block, g % Block::kGroups, block.multipliers, x, g, sums);
    compiler_barrier();
  }
  if constexpr (Block::kGroups > 1) finish_block<kTokens>(*blocks, x, sums, out);
  else memcpy(out, sums, sizeof sums);
}

template <class Block, int Values> void pack_strip(const uint8_t* rows, int count, int n_cols, uint8_t* strip) {
  const size_t blocks = n_cols / Values, bytes = sizeof(Block) / kStripRows;
  for (size_t b = 0; b < blocks; b++) {
    for (int r = 0; r < count; r++) reinterpret_cast<Block*>(strip)[b].pack(r, rows + (r * blocks + b) * bytes);
  }
}

template <class Block, int PrefetchDistance = kPrefetchDistance> struct StripFormat {
  using Prepared = Unpacked<Block::kGroups, Block::kSubBlock, Block::kBits>;
  static constexpr int kValues = Block::kGroups * kGroup, kBytes = sizeof(Block) / kStripRows, kCodebookEntries = 0;
  static constexpr int kPanelBlocks = kPanel / kValues, kPanelBytes = kPanelBlocks * sizeof(Block);
  // From this many tokens on, it pays to unpack each block first. Q8_0 has little to unpack.
  static constexpr int kPrefillTokens = kBytes > kValues ? 32 : 16;

  static void pack(const uint8_t* rows, int count, int n_cols, uint8_t* strip) {
    pack_strip<Block, kValues>(rows, count, n_cols, strip);
  }

  // Unpacks one strip's panel, and multiplies it by the tokens. It prefetches the strip's next panel meanwhile.
  static void prefill_panel(const uint8_t* panel, int groups, const Q8Activations* x, int tokens, Sums* out) {
    const int round_bytes = max(kPanelBytes / (tokens / kTokensAtOnce), 256);
    Prepared unpacked[kPanelBlocks];
    for (int b = 0; b < groups / Block::kGroups; b++) unpacked[b].unpack(reinterpret_cast<const Block*>(panel)[b]);
    for (int t = 0, fetched = 0; t < tokens; t += kTokensAtOnce) {
      for (const int end = min(fetched + round_bytes, kPanelBytes); fetched < end; fetched += 64)
        prefetch<64>(panel + kPanelBytes, fetched);
      add_unpacked_panel(unpacked, groups, x + t, out + t);
    }
  }

  // Adds the strips' first panel, times the activations from `column` on, to the sums.
  MD_INLINE void add_panel(const Strips& strips, const Activations& x, int column, Sums* out) {
    const int prefilled = x.tokens < kPrefillTokens ? 0 : x.tokens / kTokensAtOnce * kTokensAtOnce;
    const int groups = min(x.n_cols - column, kPanel) / kGroup;
    const Q8Activations* panel = x.panels + size_t(column / kPanel) * x.tokens;
    for (int s = 0; prefilled && s < strips.count; s++) {
      prefill_panel(strips.first + s * strips.stride, groups, panel, prefilled, out + s * x.tokens);
    }
    for (int t = prefilled, n_tokens; t < x.tokens; t += n_tokens) {
      // Split a few more tokens than fit evenly: the first call keeps pace with memory, and the last is not tiny.
      const int rest = x.tokens - t;
      n_tokens = rest <= kTokensAtOnce ? rest : min(kTokensAtOnce, (rest + 1) / 2);
      with_count<kTokensAtOnce>(n_tokens, [&]<int Tokens> {
        add_panels<Tokens, Block, PrefetchDistance>(strips, groups, panel + t, out + t, x.tokens);
      });
    }
  }

  static void multiply(Strips strips, const Activations& x, float* results) {
    memset(results, 0, strips.count * x.tokens * sizeof(Sums));
    for (int column = 0; column < x.n_cols; column += kPanel, strips.first += kPanelBytes)
      add_panel(strips, x, column, reinterpret_cast<Sums*>(results));
  }

  static void dequantize(Strips strip, int row, int n_cols, float* out) {
    const int h = row / kLanes, lane = row % kLanes;
    for (int at = 0; at < n_cols; at += 4) {
      const Block& block = reinterpret_cast<const Block*>(strip.first)[at / kValues];
      const int column = at % kValues, sub = column / Block::kSubBlock;
      float scale = block.scale(h)[lane], minimum = block.minimum(sub, h)[lane];
      if constexpr (Block::kGroups > 1) {
        scale *= int8_t(block.multipliers(sub, h)[4 * lane + sub % 4]);
        minimum *= block.minimum_scale(h)[lane];
      }
      const U8xN quad = block.quad(column / kGroup, column % kGroup / 4, h);
      for (int i = 0; i < 4; i++) out[at + i] = scale * int8_t(quad[4 * lane + i]) - minimum;
    }
  }
};

}  // namespace
}  // namespace md
