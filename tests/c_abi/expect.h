#pragma once

#include <dlops.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                   \
  if (!(condition)) {                                                       \
    printf("line %d: %s (%s)\n", __LINE__, #condition, dlops_last_error()); \
    exit(1);                                                                \
  }
#define REFUSED(call, words) EXPECT((call) != DLOPS_OK && strstr(dlops_last_error(), words))
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
