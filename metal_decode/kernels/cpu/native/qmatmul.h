// A strip of quantized rows times any number of tokens: the whole cost of decoding.
//
// Four activations are broadcast against four weights of each of sixteen rows, so no sum crosses lanes. A panel of
// weights comes from memory once, and serves every token before the next is read.
#pragma once

#include "quants.h"

namespace md {
namespace {

constexpr int kTokensAtOnce = 4;   // Their sums fill the registers.
constexpr int kTokensToUnpack = 32;

using Sums = F32x8[2];  // One token's, for sixteen rows.
using Multipliers = I16x16[2];

template <class Block> MD_INLINE void take_multipliers(const Block& block, Multipliers* out) {
  MD_UNROLL_LARGE for (int sub_block = 0; sub_block < kPanel / Block::kSubBlock; sub_block++) {
    MD_UNROLL for (int h = 0; h < 2; h++) out[sub_block][h] = block.multiplier(sub_block, h);
  }
  forget_memory();
}

// A block whose bit fields have been taken apart, which pays once many tokens share it. Its values are the same.
template <class Block> struct Unpacked {
  static constexpr int kGroups = Block::kGroups, kSubBlock = Block::kSubBlock, kBits = Block::kBits;
  static constexpr int kSubBlocks = kGroups * kGroup / kSubBlock, kPeriod = 1;
  using Quad = decltype(Block().quad(0, 0, 0));
  Quad quads[kGroups][8][2];
  Multipliers multipliers[kSubBlocks];
  F32x8 minimums[kSubBlocks][2], scales[2], minimum_scales[2];

  MD_METHOD void take(const Block& block) {
    if constexpr (kGroups > 1) take_multipliers(block, multipliers);
    MD_UNROLL for (int h = 0; h < 2; h++) {
      MD_UNROLL_LARGE for (int g = 0; g < kGroups; g++) {
        MD_UNROLL for (int q = 0; q < 8; q++) quads[g][q][h] = block.quad(g, q, h);
        forget_memory();
      }
      MD_UNROLL_LARGE for (int sub_block = 0; sub_block < kSubBlocks; sub_block++) {
        minimums[sub_block][h] = block.minimum(sub_block, h);
      }
      scales[h] = block.scale(h);
      if constexpr (kGroups > 1) minimum_scales[h] = block.minimum_scale(h);
    }
  }
  MD_METHOD Quad quad(int g, int q, int h) const { return quads[g][q][h]; }
  MD_METHOD F32x8 minimum(int sub_block, int h) const { return minimums[sub_block][h]; }
  MD_METHOD F32x8 scale(int h) const { return scales[h]; }
  MD_METHOD F32x8 minimum_scale(int h) const { return minimum_scales[h]; }
};

template <class Block> constexpr bool kIsUnpacked = false;
template <class Block> constexpr bool kIsUnpacked<Unpacked<Block>> = true;

// One of several parts of this size.
template <int Bytes> MD_INLINE void prefetch(const void* from, size_t part) {
  const char* start = static_cast<const char*>(from) + part * Bytes;
  MD_UNROLL for (int at = 0; at < Bytes; at += 64) __builtin_prefetch(start + at);
}

// While one stretch of weights is multiplied the next is fetched, as four streams: a core gets more from memory so than
// from one. Stretches ignore strips. Shorter ones put two streams on a page, and longer ones overrun a small matrix.
struct Prefetcher {
  static constexpr int kStreams = 4;
  static constexpr uintptr_t kStretch = 32 << 10, kStride = kStretch / kStreams;
  uintptr_t at;

  static Prefetcher of(const void* now) {
    const uintptr_t done = uintptr_t(now) % kStretch;
    return {uintptr_t(now) - done + kStretch + done / kStreams};
  }

  // The i-th of `Steps` shares of the `part`-th so many bytes.
  template <int Bytes, int Steps = 1> MD_METHOD void fetch(size_t part, int i = 0) const {
    constexpr int kEach = Bytes / kStreams, kLines = (kEach + 63) / 64;
    MD_UNROLL for (int line = 0; line < kLines; line++) {
      MD_UNROLL for (int stream = 0; stream < kStreams; stream++) {
        if ((line * kStreams + stream) * Steps / (kLines * kStreams) != i) continue;
        const uintptr_t address = at + stream * kStride + part * kEach + line * kEach / kLines;
        __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);  // Not into L1, where the tokens are.
      }
    }
  }
};

// The integer products of the block's group `g` and the panel's group `at`, times their multipliers. They are exact.
template <int Tokens, class Block>
MD_INLINE void products(const Block& block, unsigned g, const Multipliers* multipliers, const Q8Activations* x, unsigned at,
                        I32x8 (&wide)[Tokens][2]) {
  // Quads that share a multiplier, and whose products add up within a word.
  constexpr int kFit = Block::kBits == 8 ? 1 : 128 >> Block::kBits;
  constexpr int kRun = kFit < Block::kSubBlock / 4 ? kFit : Block::kSubBlock / 4;
  MD_UNROLL for (int run = 0; run < 8; run += kRun) {
    I16x16 words[Tokens][2];
    MD_UNROLL for (int q = run; q < run + kRun; q++) {
      decltype(block.quad(0, 0, 0)) weights[2] = {block.quad(g, q, 0), block.quad(g, q, 1)};
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        const I8x32 four = I8x32(splat4(load<uint32_t>(x[t].quants + at * kGroup + 4 * q)));
        MD_UNROLL for (int h = 0; h < 2; h++) {
          const I16x16 product = pair_products(weights[h], four);
          if (q == run) words[t][h] = product;
          else add_in_place(words[t][h], product);
          if (q + 1 < run + kRun) continue;
          I16x16 by = I16x16{} + 1;
          if constexpr (Block::kGroups > 1) by = multipliers[g * (kGroup / Block::kSubBlock) + 4 * q / Block::kSubBlock][h];
          wide[t][h] = run == 0 ? pair_products(words[t][h], by) : wide[t][h] + pair_products(words[t][h], by);
          pin(wide[t][h]);
        }
      }
    }
  }
}

// A panel that is one block of eight groups. Its two float scales are applied once, at the end.
// The loop over groups is unrolled no further than the block's layout needs: more overflows the CPU's cache of
// decoded instructions, above all where two threads share it.
template <int Tokens, class Block> requires(Block::kGroups > 1)
void add_panel(const Block* __restrict block, int, const Q8Activations* __restrict x, Sums* __restrict out, Prefetcher ahead) {
  constexpr int kSubBlocks = kPanel / Block::kSubBlock;
  Sums sums[Tokens] = {}, minimums[Tokens] = {};
  Multipliers own[kSubBlocks];
  const Multipliers* multipliers = own;
  if constexpr (kIsUnpacked<Block>) multipliers = block->multipliers;
  else take_multipliers(*block, own);
  MD_KEEP_LOOP for (unsigned period = 0; period < 8 / Block::kPeriod; period++) {
    MD_UNROLL_LARGE for (unsigned i = 0; i < Block::kPeriod; i++) {
      const unsigned g = period * Block::kPeriod + i;
      // What comes next from far away: weights from memory, or in a long pass the tokens after these.
      if (kIsUnpacked<Block>) prefetch<Tokens * sizeof(Q8Activations) / 8>(x + 2 * Tokens, g);
      else ahead.fetch<sizeof(Block) / 8 * Block::kPeriod, Block::kPeriod>(period, i);
      I32x8 wide[Tokens][2];
      products(*block, g, multipliers, x, g, wide);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        MD_UNROLL for (int h = 0; h < 2; h++) {
          sums[t][h] = multiply_add(to_float(wide[t][h]), splat(x[t].scales[g]), sums[t][h]);
          pin(sums[t][h]);
        }
      }
      forget_memory();
    }
  }
  MD_UNROLL_LARGE for (int sub_block = 0; sub_block < (Block::kBits < 8 ? kSubBlocks : 0); sub_block++) {
    const Sums minimum = {block->minimum(sub_block, 0), block->minimum(sub_block, 1)};
    MD_UNROLL for (int t = 0; t < Tokens; t++) {
      const F32x8 sum = splat((Block::kSubBlock == kGroup ? x[t].sums : x[t].half_sums)[sub_block]);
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

// A panel of at most eight blocks of one group.
template <int Tokens, class Block> requires(Block::kGroups == 1)
void add_panel(const Block* __restrict block, int count, const Q8Activations* __restrict x, Sums* __restrict out,
               Prefetcher ahead) {
  for (int g = 0; g < count; g++, block++) {
    if (kIsUnpacked<Block>) prefetch<Tokens * sizeof(Q8Activations) / 8>(x + 2 * Tokens, g);
    else ahead.fetch<sizeof(Block)>(g);
    I32x8 wide[Tokens][2];
    products(*block, 0, nullptr, x, g, wide);
    MD_UNROLL for (int h = 0; h < 2; h++) {
      const F32x8 scale = block->scale(h), minimum = -block->minimum(0, h);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        out[t][h] = multiply_add(to_float(wide[t][h]), scale * x[t].scales[g], out[t][h]);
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
      for (int r = 0; r < count; r++) reinterpret_cast<Block*>(strip)[b].take(r, rows + (r * blocks + b) * kBytes);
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
        constexpr int kRounds = kTokensToUnpack / kTokensAtOnce;  // The first so many share the fetching.
        Unpacked<Block> unpacked[kPanelBlocks];
        for (int b = 0; b < count; b++) unpacked[b].take(block[b]);
        for (; t + kTokensAtOnce <= x.tokens; t += kTokensAtOnce) {
          if (t < kTokensToUnpack) ahead.fetch<kPanelBlocks * sizeof(Block) / kRounds>(t / kTokensAtOnce);
          add_panel<kTokensAtOnce>(unpacked, count, panels + t, out + t, ahead);
        }
      }
      for (int some; t < x.tokens; t += some) {
        // Five or six tokens go as two even shares: the first then keeps pace with memory, and the second is not tiny.
        const int rest = x.tokens - t;
        some = rest <= kTokensAtOnce ? rest : min(kTokensAtOnce, (rest + 1) / 2);
        kByCount[some - 1](block, count, panels + t, out + t, ahead);
      }
    }
  }

  static void dequantize(const uint8_t* strip, int row, int n_cols, float* out) {
    const int h = row / 8, lane = row % 8;
    for (int at = 0; at < n_cols; at += 4) {
      const Block& block = reinterpret_cast<const Block*>(strip)[at / kValues];
      const int column = at % kValues, sub_block = column / Block::kSubBlock;
      float scale = block.scale(h)[lane], minimum = block.minimum(sub_block, h)[lane];
      if constexpr (Block::kGroups > 1) {
        scale *= block.multiplier(sub_block, h)[2 * lane];
        minimum *= block.minimum_scale(h)[lane];
      }
      const auto quad = block.quad(column / kGroup, column % kGroup / 4, h);
      for (int i = 0; i < 4; i++) out[at + i] = scale * quad[4 * lane + i] - minimum;
    }
  }
};

}  // namespace
}  // namespace md
