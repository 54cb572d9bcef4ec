// Decides what a run does, before anything is launched.
#pragma once

#include "invoke.h"
#include "launch.h"

// Fills in the frame's branch, its variants, and the sizes of its scratch buffers.
bool choose_branch(const Kernels* kernels, const Operators* operators, Frame* frame, Error* error);
