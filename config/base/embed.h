#pragma once

// Declares `symbol` as the text of a file, which the assembler reads. A NUL is put after it. The
// Makefile must name the file as a dependency, which the compiler's own list misses.
#define EMBED(symbol, path)                                                                        \
    __asm__(".pushsection .rodata\n" #symbol ":\n"                                                 \
            ".incbin \"" path "\"\n"                                                               \
            ".byte 0\n"                                                                            \
            ".popsection");                                                                        \
    extern const char symbol[] __attribute__((visibility("hidden")))
