// Rounds floats on the host, as a `Rounding` asks. round.c is compiled for each instruction set.
#pragma once

#include "records.h"

// It may write whole vectors, so `to` must have room up to a multiple of 16 elements.
typedef void xv_rounder(char *to, const char *from, int64_t count, const Rounding *rounding);

xv_rounder xg_round_baseline, xg_round_avx2;
