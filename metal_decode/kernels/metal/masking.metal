// The score of a position that a token cannot see. It is finite, so that no subtraction gives a NaN.
#define MD_LOWEST_SCORE -1e30f

// The earliest position that the token at `position` attends to. A window of 0 means none.
inline uint md_first_visible(uint position, uint window) {
  return window > 0 && position >= window ? position + 1 - window : 0;
}
