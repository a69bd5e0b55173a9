// What the parts of the mock share.
#pragma once
#include <stdbool.h>
#include <stdlib.h>

#define MIB (1L << 20)

// Stores an answer, and gives the code of success, which is 0 in every library.
#define ANSWER(place, value) (*(place) = (value), 0)

extern _Atomic long mock_launches, mock_syncs;

static inline long setting(const char *variable, long usual) {
  const char *text = getenv(variable);
  return text ? atol(text) : usual;
}

static inline long card_bytes(void) { return setting("MOCK_GPU_MIB", 81559) * MIB; }

// Without values, large buffers are never touched, and so take no memory. Small ones carry sizes and flags.
static inline bool is_moved(size_t bytes) { return bytes <= MIB || setting("MOCK_GPU_VALUES", 0); }

static inline void *new_handle(void) { return calloc(1, 64); }
