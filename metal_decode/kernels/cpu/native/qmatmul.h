// Quantized matrix multiplication: one strip of rows times any number of tokens. Decoding spends its time here.
//
// Four activations are broadcast against four weights of each of 16 rows, so no sum crosses SIMD lanes. A panel of
// weights is read from memory once, and is multiplied by every token before the next panel is read.
#pragma once

#include "quants.h"

namespace md {
namespace {

constexpr int kTokensAtOnce = 4;     // The sums of this many tokens fill the registers.
constexpr int kTokensToUnpack = 32;  // From this many tokens on, it pays to unpack each block first.

using Sums = F32x8[2];  // One token's sums for the 16 rows of a strip.
using Multipliers = I16x16[2];

template <class Block> MD_INLINE void unpack_multipliers(const Block& block, Multipliers* out) {
  MD_UNROLL_LARGE for (int sub = 0; sub < kPanel / Block::kSubBlock; sub++) {
    MD_UNROLL for (int h = 0; h < 2; h++) out[sub][h] = block.multiplier(sub, h);
  }
  compiler_barrier();
}

// A block with its bit fields extracted in advance, for use by many tokens. The values are unchanged.
template <class Block> struct Unpacked {
  static constexpr int kGroups = Block::kGroups, kSubBlock = Block::kSubBlock, kBits = Block::kBits;
  static constexpr int kSubBlocks = kGroups * kGroup / kSubBlock, kPeriod = 1;
  using Quad = decltype(Block().quad(0, 0, 0));
  Quad quads[kGroups][8][2];
  Multipliers multipliers[kSubBlocks];
  F32x8 minimums[kSubBlocks][2], scales[2], minimum_scales[2];

  MD_METHOD void unpack(const Block& block) {
    if constexpr (kGroups > 1) unpack_multipliers(block, multipliers);
    MD_UNROLL for (int h = 0; h < 2; h++) {
      MD_UNROLL_LARGE for (int g = 0; g < kGroups; g++) {
        MD_UNROLL for (int q = 0; q < 8; q++) quads[g][q][h] = block.quad(g, q, h);
        compiler_barrier();
      }
      MD_UNROLL_LARGE for (int sub = 0; sub < kSubBlocks; sub++) minimums[sub][h] = block.minimum(sub, h);
      scales[h] = block.scale(h);
      if constexpr (kGroups > 1) minimum_scales[h] = block.minimum_scale(h);
    }
  }
  MD_METHOD Quad quad(int g, int q, int h) const { return quads[g][q][h]; }
  MD_METHOD F32x8 minimum(int sub, int h) const { return minimums[sub][h]; }
  MD_METHOD F32x8 scale(int h) const { return scales[h]; }
  MD_METHOD F32x8 minimum_scale(int h) const { return minimum_scales[h]; }
};

template <class Block> constexpr bool kIsUnpacked = false;
template <class Block> constexpr bool kIsUnpacked<Unpacked<Block>> = true;

// Prefetches chunk number `chunk`, where each chunk has `Bytes` bytes.
template <int Bytes> MD_INLINE void prefetch(const void* from, size_t chunk) {
  const char* start = static_cast<const char*>(from) + chunk * Bytes;
  MD_UNROLL for (int at = 0; at < Bytes; at += 64) __builtin_prefetch(start + at);
}

// Prefetches the next window of weights while this one is multiplied, as four streams, which are faster than one.
// Windows ignore strip boundaries. Smaller ones put two streams on a page, and larger ones overrun a small matrix.
struct Prefetcher {
  static constexpr int kStreams = 4;
  static constexpr uintptr_t kWindow = 32 << 10, kStride = kWindow / kStreams;
  uintptr_t at;

  static Prefetcher of(const void* current) {
    const uintptr_t offset = uintptr_t(current) % kWindow;
    return {uintptr_t(current) - offset + kWindow + offset / kStreams};
  }

  // Prefetches chunk number `chunk`, of `Bytes` bytes. The work is spread over `Steps` calls, and this is call i.
  template <int Bytes, int Steps = 1> MD_METHOD void fetch(size_t chunk, int i = 0) const {
    constexpr int kStreamBytes = Bytes / kStreams, kLines = (kStreamBytes + 63) / 64;
    MD_UNROLL for (int line = 0; line < kLines; line++) {
      MD_UNROLL for (int stream = 0; stream < kStreams; stream++) {
        if ((line * kStreams + stream) * Steps / (kLines * kStreams) != i) continue;
        const uintptr_t address = at + stream * kStride + chunk * kStreamBytes + line * kStreamBytes / kLines;
        __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);  // Not into L1, where the tokens are.
      }
    }
  }
};

// The exact integer dot products of the block's group `g` with the activations' group `x_group`, times the multipliers.
template <int Tokens, class Block>
MD_INLINE void products(const Block& block, unsigned g, const Multipliers* multipliers, const Q8Activations* x,
                        unsigned x_group, I32x8 (&sums32)[Tokens][2]) {
  // A run is as many quads as share a multiplier and can be summed in 16 bits without overflow.
  constexpr int kMaxRun = Block::kBits == 8 ? 1 : 128 >> Block::kBits;
  constexpr int kRun = kMaxRun < Block::kSubBlock / 4 ? kMaxRun : Block::kSubBlock / 4;
  MD_UNROLL for (int run = 0; run < 8; run += kRun) {
    I16x16 sums16[Tokens][2];
    MD_UNROLL for (int q = run; q < run + kRun; q++) {
      decltype(block.quad(0, 0, 0)) weights[2] = {block.quad(g, q, 0), block.quad(g, q, 1)};
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        const I8x32 four = I8x32(splat4(load<uint32_t>(x[t].quants + x_group * kGroup + 4 * q)));
        MD_UNROLL for (int h = 0; h < 2; h++) {
          const I16x16 product = pair_products(weights[h], four);
          if (q == run) sums16[t][h] = product;
          else add_in_place(sums16[t][h], product);
          if (q + 1 < run + kRun) continue;
          I16x16 by = I16x16{} + 1;
          if constexpr (Block::kGroups > 1)
            by = multipliers[g * (kGroup / Block::kSubBlock) + 4 * q / Block::kSubBlock][h];
          sums32[t][h] = run == 0 ? pair_products(sums16[t][h], by) : sums32[t][h] + pair_products(sums16[t][h], by);
          pin(sums32[t][h]);
        }
      }
    }
  }
}

// Accumulates a panel that is one block of eight groups. The block's two float scales are applied once, at the end.
// The loop over groups is unrolled only as far as the layout needs: more overflows the CPU's micro-op cache, above
// all when two threads share a core.
template <int Tokens, class Block> requires(Block::kGroups > 1)
void add_panel(const Block* __restrict block, int, const Q8Activations* __restrict x, Sums* __restrict out,
               Prefetcher ahead) {
  constexpr int kSubBlocks = kPanel / Block::kSubBlock;
  Sums sums[Tokens] = {}, minimums[Tokens] = {};
  Multipliers local[kSubBlocks];
  const Multipliers* multipliers = local;
  if constexpr (kIsUnpacked<Block>) multipliers = block->multipliers;
  else unpack_multipliers(*block, local);
  MD_KEEP_LOOP for (unsigned period = 0; period < 8 / Block::kPeriod; period++) {
    MD_UNROLL_LARGE for (unsigned i = 0; i < Block::kPeriod; i++) {
      const unsigned g = period * Block::kPeriod + i;
      // Prefetch what is least likely to be cached: later tokens during prefill, and otherwise the next weights.
      if (kIsUnpacked<Block>) prefetch<Tokens * sizeof(Q8Activations) / 8>(x + 2 * Tokens, g);
      else ahead.fetch<sizeof(Block) / 8 * Block::kPeriod, Block::kPeriod>(period, i);
      I32x8 sums32[Tokens][2];
      products(*block, g, multipliers, x, g, sums32);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        MD_UNROLL for (int h = 0; h < 2; h++) {
          sums[t][h] = multiply_add(to_float(sums32[t][h]), splat(x[t].scales[g]), sums[t][h]);
          pin(sums[t][h]);
        }
      }
      compiler_barrier();
    }
  }
  MD_UNROLL_LARGE for (int sub = 0; sub < (Block::kBits < 8 ? kSubBlocks : 0); sub++) {
    const Sums minimum = {block->minimum(sub, 0), block->minimum(sub, 1)};
    MD_UNROLL for (int t = 0; t < Tokens; t++) {
      const F32x8 sum = splat((Block::kSubBlock == kGroup ? x[t].sums : x[t].half_sums)[sub]);
      MD_UNROLL for (int h = 0; h < 2; h++) {
        minimums[t][h] = multiply_add(minimum[h], sum, minimums[t][h]);
        pin(minimums[t][h]);
      }
    }
  }
  MD_UNROLL for (int h = 0; h < 2; h++) {
    const F32x8 scale = block->scale(h), minimum_scale = -block->minimum_scale(h);
    MD_UNROLL for (int t = 0; t < Tokens; t++) {
      out[t][h] += multiply_add(scale, sums[t][h], minimum_scale * minimums[t][h]);
    }
  }
}

// Accumulates a panel of at most eight blocks, each of one group.
template <int Tokens, class Block> requires(Block::kGroups == 1)
void add_panel(const Block* __restrict block, int count, const Q8Activations* __restrict x, Sums* __restrict out,
               Prefetcher ahead) {
  for (int g = 0; g < count; g++, block++) {
    if (kIsUnpacked<Block>) prefetch<Tokens * sizeof(Q8Activations) / 8>(x + 2 * Tokens, g);
    else ahead.fetch<sizeof(Block)>(g);
    I32x8 sums32[Tokens][2];
    products(*block, 0, nullptr, x, g, sums32);
    MD_UNROLL for (int h = 0; h < 2; h++) {
      const F32x8 scale = block->scale(h), minimum = -block->minimum(0, h);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        out[t][h] = multiply_add(to_float(sums32[t][h]), scale * x[t].scales[g], out[t][h]);
        if (Block::kBits < 8) out[t][h] = multiply_add(minimum, splat(x[t].sums[g]), out[t][h]);
      }
    }
  }
}

template <class Block> struct StripFormat {
  static constexpr int kValues = Block::kGroups * kGroup, kBytes = sizeof(Block) / kStripRows;
  static constexpr int kPanelBlocks = kPanel / kValues;

  static void pack(const uint8_t* rows, int count, int n_cols, uint8_t* strip) {
    const size_t blocks = n_cols / kValues;
    for (size_t b = 0; b < blocks; b++) {
      for (int r = 0; r < count; r++) reinterpret_cast<Block*>(strip)[b].pack(r, rows + (r * blocks + b) * kBytes);
    }
  }

  static void multiply(const uint8_t* strip, const Activations& x, float* results) {
    static constexpr void (*kByCount[kTokensAtOnce])(const Block*, int, const Q8Activations*, Sums*, Prefetcher) = {
        add_panel<1, Block>, add_panel<2, Block>, add_panel<3, Block>, add_panel<4, Block>};
    const Block* block = reinterpret_cast<const Block*>(strip);
    const Q8Activations* panels = x.panels;
    Sums* out = reinterpret_cast<Sums*>(results);
    memset(results, 0, x.tokens * sizeof(Sums));
    for (int left = x.n_cols / kValues; left > 0; left -= kPanelBlocks, block += kPanelBlocks, panels += x.tokens) {
      const int count = min(left, kPanelBlocks);
      const Prefetcher ahead = Prefetcher::of(block);
      int t = 0;
      if (x.tokens >= kTokensToUnpack) {
        constexpr int kRounds = kTokensToUnpack / kTokensAtOnce;  // Prefetching is spread over this many iterations.
        Unpacked<Block> unpacked[kPanelBlocks];
        for (int b = 0; b < count; b++) unpacked[b].unpack(block[b]);
        for (; t + kTokensAtOnce <= x.tokens; t += kTokensAtOnce) {
          if (t < kTokensToUnpack) ahead.fetch<kPanelBlocks * sizeof(Block) / kRounds>(t / kTokensAtOnce);
          add_panel<kTokensAtOnce>(unpacked, count, panels + t, out + t, ahead);
        }
      }
      for (int n_tokens; t < x.tokens; t += n_tokens) {
        // Split five or six tokens evenly: the first call then keeps pace with memory, and the second is not tiny.
        const int rest = x.tokens - t;
        n_tokens = rest <= kTokensAtOnce ? rest : min(kTokensAtOnce, (rest + 1) / 2);
        kByCount[n_tokens - 1](block, count, panels + t, out + t, ahead);
      }
    }
  }

  static void dequantize(const uint8_t* strip, int row, int n_cols, float* out) {
    const int h = row / 8, lane = row % 8;
    for (int at = 0; at < n_cols; at += 4) {
      const Block& block = reinterpret_cast<const Block*>(strip)[at / kValues];
      const int column = at % kValues, sub = column / Block::kSubBlock;
      float scale = block.scale(h)[lane], minimum = block.minimum(sub, h)[lane];
      if constexpr (Block::kGroups > 1) {
        scale *= block.multiplier(sub, h)[2 * lane];
        minimum *= block.minimum_scale(h)[lane];
      }
      const auto quad = block.quad(column / kGroup, column % kGroup / 4, h);
      for (int i = 0; i < 4; i++) out[at + i] = scale * quad[4 * lane + i] - minimum;
    }
  }
};

}  // namespace
}  // namespace md
