// What an entry does if no other file defines it. `build.py` picks one of these by the entry's name.
#include "mock.h"

_Atomic long mock_launches, mock_syncs;

static int succeed(void) { return 0; }

static int make_handle(void **handle) {
  *handle = new_handle();
  return 0;
}

static int count_launch(void) {
  mock_launches++;
  return 0;
}

static int count_sync(void) {
  mock_syncs++;
  return 0;
}
