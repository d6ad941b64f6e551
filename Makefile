BUILD ?= build
CFLAGS ?= -O2 -g
NVCCFLAGS ?= -O3
CUDA ?= auto
CUDA_BUILD ?= $(BUILD)

# A -j on the command line wins over this one.
ifeq ($(MAKELEVEL),0)
MAKEFLAGS += -j$(shell nproc)
endif
MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:
.SECONDEXPANSION:
.PHONY: all clean FORCE

all: $(BUILD)/pagoda

clean:
	$(RM) -r $(BUILD)

# Sources and flags.

LIBRARIES := libuv libmicrohttpd jansson libpcre2-8 libutf8proc libcurl gnutls sqlite3
SOURCES := $(sort $(shell find config kvcache scheduler kernels engine server -name '*.c' \
    -not -path 'kernels/cuda/*' -not -path server/main.c 2>/dev/null))
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o)

C_OPTIONS := -std=c11 -D_GNU_SOURCE -I. -pthread -Wall -Wextra -Wshadow -Wstrict-prototypes \
    -Wmissing-prototypes -Wvla $(shell pkg-config --cflags $(LIBRARIES) 2>/dev/null)
C_STRICT := -Werror
CUDA_OPTIONS := -std=c++17 -I. -DPAGODA_CUDA -Xcompiler=-Wall,-Wextra
CUDA_STRICT := -Werror=all-warnings -Xcompiler=-Werror
HOPPER := -gencode=arch=compute_90a,code=sm_90a
AMPERE_AND_LATER := -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80
# RPATH, unlike RUNPATH, also serves the libraries that a bundled library needs.
LINK_OPTIONS := -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/lib' \
    $(shell pkg-config --libs $(LIBRARIES) 2>/dev/null) -pthread -lm -ldl

CUDA_SOURCES := $(sort $(wildcard kernels/cuda/*.cu))
TOOLKIT := $(if $(CUDA_SOURCES),$(shell deploy/find-cuda.sh $(CUDA)))
ifeq ($(filter auto pypi 0,$(CUDA)),)
$(error CUDA=$(CUDA): expected auto, pypi or 0)
endif
ifneq ($(TOOLKIT),)
TOOLKIT_LIB := $(firstword $(wildcard $(TOOLKIT)/lib64 $(TOOLKIT)/lib))
OBJECTS += $(CUDA_SOURCES:%=$(CUDA_BUILD)/%.o) \
    $(patsubst %.c,$(BUILD)/%.o,$(sort $(wildcard kernels/cuda/*.c)))
C_OPTIONS += -DPAGODA_CUDA -isystem $(TOOLKIT)/include
# Neither libcuda nor cuBLASLt is linked, so the program starts on a machine that lacks them.
LINK_OPTIONS += -L$(TOOLKIT_LIB) -Wl,-rpath,$(TOOLKIT_LIB) -lcudart_static -lstdc++ -lrt
endif

COMPILE_C = $(CC) $(CFLAGS) $(C_OPTIONS)
COMPILE_CUDA = $(TOOLKIT)/bin/nvcc $(NVCCFLAGS) $(CUDA_OPTIONS)
LINK = $(CC) $(CFLAGS) $(LDFLAGS) $(filter %.o %.a,$^) $(LINK_OPTIONS)

# A .flags file changes only when its text does, so another flag or one source fewer rebuilds
# what it touches and no more.
$(BUILD)/c.flags: TEXT = $(COMPILE_C)
$(CUDA_BUILD)/cuda.flags: TEXT = $(COMPILE_CUDA) $(HOPPER) $(AMPERE_AND_LATER)
$(BUILD)/link.flags: TEXT = $(LDFLAGS) $(LINK_OPTIONS) $(OBJECTS)
%.flags: FORCE
	@mkdir -p $(@D)
	@text='$(subst ','\'',$(TEXT))'; echo "$$text" | cmp -s - $@ || echo "$$text" >$@

# Objects.

$(BUILD)/%.o: %.c $(BUILD)/c.flags
	@mkdir -p $(@D)
	@echo "  cc    $<"
	@$(COMPILE_C) $(C_STRICT) -MMD -MP -c $< -o $@

$(CUDA_BUILD)/%.cu.o: %.cu $(CUDA_BUILD)/cuda.flags
	@mkdir -p $(@D)
	@echo "  nvcc  $<"
	@$(COMPILE_CUDA) $(CUDA_STRICT) $(HOPPER) $(if $(filter %_hopper,$*),,$(AMPERE_AND_LATER)) \
	    -MMD -MP -c $< -o $@

$(BUILD)/libpagoda.a: $(OBJECTS) $(BUILD)/link.flags
	@$(RM) $@
	@$(AR) qcs $@ $(OBJECTS)

-include $(wildcard $(OBJECTS:.o=.d) $(addprefix $(BUILD)/,server/main.d tests/*/*.d tests/*/*/*.d))

# Programs.

define link
@echo "  link  $@"
@$(LINK) $(1) -o $@
endef

$(BUILD)/pagoda: $(BUILD)/server/main.o $(BUILD)/libpagoda.a
	$(link)

unit_objects = $(patsubst %.c,$(BUILD)/%.o,$(wildcard tests/unit/$(1)/*.c))
$(BUILD)/test-%: $$(call unit_objects,$$*) $(BUILD)/libpagoda.a
	$(call link,-lcriterion)

$(BUILD)/driver-%: $(BUILD)/tests/e2e/drivers/%.o $(BUILD)/libpagoda.a
	$(link)

$(BUILD)/bench-%: $(BUILD)/tests/bench/%.o $(BUILD)/libpagoda.a
	$(link)
