// How both forms of attention turn scores into weights.

// Hooks. With `clears_nan`, a score of +inf stands for NaN too, and makes its whole row weigh 0.
bool hides_keys() { return false; }
bool clears_nan() { return false; }
// Whether a row whose scores are all -inf gives NaN.
bool blind_is_nan() { return false; }
// Where the first round starts for a block of queries from this row on. Their windows hide the rest.
int window_start(Int row) { return 0; }

float weight_of(Float score, Float top) { return clears_nan() && score == INFINITY ? 0 : fading(score - top); }

// What stands in for a total weight of 0.
float blind_divisor() { return blind_is_nan() ? NAN : 1; }
