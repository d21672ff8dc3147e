// Prefill. Sixteen rows are unpacked once into a tile with a lane for each row, and then multiplied
// by every token: four activations are broadcast against four weights of each of eight rows.
#pragma once

#include "matvec.h"

namespace md {
namespace {

constexpr int kStrips = kTileRows / 8;

// One span of columns, for all the rows of a tile.
template <class Type> struct TileSpan {
  typename Type::Quants quads[Type::kSpan / 4][kStrips];
  F32x8 scale[kStrips], offset[kStrips];
};

// Rows past the last repeat it, and their results are dropped.
template <class Type>
void unpack_tile(const uint8_t* weights, int rows, int width, TileSpan<Type>* tile) {
  static_assert(sizeof(TileSpan<Type>) <= tile_bytes(Type::kSpan));
  constexpr int kSpans = Type::kValues / Type::kSpan, kQuads = Type::kSpan / 4;
  const size_t blocks = width / Type::kValues;
  for (size_t b = 0; b < blocks; b++, tile += kSpans) {
    for (int strip = 0; strip < kStrips; strip++) {
      const uint8_t* block[8];
      I32x8 scales[2][8], offsets[2][8], quads[8];
      MD_UNROLL for (int r = 0; r < 8; r++) {
        block[r] = weights + (lesser(8 * strip + r, rows - 1) * blocks + b) * Type::kBytes;
        MD_UNROLL for (int at = 0; at < Type::kBytes; at += 64) {
          __builtin_prefetch(block[r] + kTileRows * blocks * Type::kBytes + at, 0, 1);  // The next tile.
        }
        const Scales s = Type::scales(block[r]);
        MD_UNROLL for (int i = 0; i < 2; i++) scales[i][r] = I32x8(s.scale[i]), offsets[i][r] = I32x8(s.offset[i]);
      }
      MD_UNROLL for (int i = 0; 8 * i < kSpans; i++) transpose(scales[i]), transpose(offsets[i]);
      MD_UNROLL for (int span = 0; span < kSpans; span++) {
        tile[span].scale[strip] = F32x8(scales[span / 8][span % 8]);
        tile[span].offset[strip] = F32x8(offsets[span / 8][span % 8]);
      }
      MD_UNROLL for (int g = 0; g < Type::kValues / kGroup; g++) {
        MD_UNROLL for (int r = 0; r < 8; r++) quads[r] = I32x8(Type::quants(block[r], g));
        transpose(quads);
        MD_UNROLL for (int i = 0; i < 8; i++) {
          tile[(8 * g + i) / kQuads].quads[i % kQuads][strip] = typename Type::Quants(quads[i]);
        }
      }
    }
  }
}

// The tile times kTileTokens tokens, from `first` on.
template <class Type>
void multiply_tile(const TileSpan<Type>* tile, const Activations& x, int first, F32x8 (&out)[kTileTokens][kStrips]) {
  constexpr int kQuads = Type::kSpan / 4;
  constexpr int kRun = Type::kBits == 8 ? 1 : 128 >> Type::kBits;  // Products that add up within a word.
  const Token token(x, first);
  const float* sums = Type::kSpan == kGroup ? token.sums : token.half_sums;
  const size_t width = x.width, groups = width / kGroup, spans = width / Type::kSpan;
  for (size_t span = 0; span < spans; span++, tile++) {
    I32x8 wide[kTileTokens][kStrips];
    MD_UNROLL for (int run = 0; run < kQuads; run += kRun) {
      I16x16 words[kTileTokens][kStrips];
      MD_UNROLL for (int quad = run; quad < run + kRun; quad++) {
        MD_UNROLL for (int t = 0; t < kTileTokens; t++) {
          const I8x32 four = I8x32(splat4(load<uint32_t>(token.quants + t * width + span * Type::kSpan + 4 * quad)));
          MD_UNROLL for (int s = 0; s < kStrips; s++) {
            const I16x16 product = pair_products(tile->quads[quad][s], four);
            words[t][s] = quad == run ? product : words[t][s] + product;
            pin(words[t][s]);
            if (quad + 1 < run + kRun) continue;
            wide[t][s] = run == 0 ? pair_sums(words[t][s]) : wide[t][s] + pair_sums(words[t][s]);
            pin(wide[t][s]);
          }
        }
      }
    }
    MD_UNROLL for (int t = 0; t < kTileTokens; t++) {
      const float x_scale = token.scales[t * groups + span * Type::kSpan / kGroup], x_sum = sums[t * spans + span];
      MD_UNROLL for (int s = 0; s < kStrips; s++) {
        out[t][s] += to_float(wide[t][s]) * (tile->scale[s] * x_scale);
        if (Type::kBits < 8) out[t][s] -= tile->offset[s] * x_sum;
      }
    }
  }
}

// Whole sets of kTileTokens tokens go through tiles; the rest, and so all of decoding, go a row at a time.
template <class Type>
void multiply(const uint8_t* weights, int rows, const Activations& x, float* out, size_t stride, void* scratch) {
  const size_t row_bytes = size_t(x.width) / Type::kValues * Type::kBytes;
  const int tiled = x.tokens - x.tokens % kTileTokens;
  for (int top = 0; top < rows; top += kTileRows, weights += kTileRows * row_bytes, out += kTileRows) {
    const int height = lesser(kTileRows, rows - top);
    if constexpr (Type::kValues == 1) {
      for (int t = 0; t < x.tokens; t += t < tiled ? kTileTokens : 1) {
        for (int r = 0; r < height; r++) {
          const uint8_t* row = weights + r * row_bytes;
          const float* values = x.values + size_t(t) * x.width;
          if (t < tiled) float_dots<Type, kTileTokens>(row, x.width, values, out + t * stride + r, stride);
          else float_dots<Type, 1>(row, x.width, values, out + t * stride + r, stride);
        }
      }
    } else {
      auto* tile = static_cast<TileSpan<Type>*>(scratch);
      if (tiled) unpack_tile(weights, height, x.width, tile);
      for (int first = 0; first < tiled; first += kTileTokens) {
        F32x8 sums[kTileTokens][kStrips] = {};
        multiply_tile(tile, x, first, sums);
        for (int t = 0; t < kTileTokens; t++) memcpy(out + (first + t) * stride, sums[t], height * sizeof(float));
      }
      for (int t = tiled; t < x.tokens; t++) {
        const Token token(x, t);
        for (int r = 0; r < height; r++)
          out[t * stride + r] = dot<Type>(weights + r * row_bytes, x.width / kGroup, token);
      }
    }
  }
}

}  // namespace
}  // namespace md
