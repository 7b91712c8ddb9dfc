// Lets a kernel that was compiled for AddressSanitizer run without it: each of its calls does
// nothing. The sanitizer's own functions are loaded first, and so take the place of these.
#pragma once

asm(R"(
  .macro do_nothing names:vararg
    .irp name, \names
      .globl __asan_\name
      .type __asan_\name, @function
      __asan_\name: ret
    .endr
  .endm
  .pushsection .text
  do_nothing init, version_mismatch_check_v8, register_globals, unregister_globals
  do_nothing before_dynamic_init, after_dynamic_init, handle_no_return
  do_nothing load1, load2, load4, load8, load16, loadN
  do_nothing store1, store2, store4, store8, store16, storeN
  .popsection
)");
