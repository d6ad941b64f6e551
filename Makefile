# make                     build/pagoda
# make run                 set up, build and serve MODEL with the flags in ARGS
# make test, lint, format  set up, then do that
# make test-sanitizers     run the tests under ASan, UBSan and TSan
# make test-models         run the longer tests, of real models
# make test-vulkan         run the kernels' tests and some models on Vulkan, in software
# make test-clients        run published clients and agents against the server
# make test-replicas       test replicas on a PostgreSQL that the tests start
# make test-deploy         test the page, the package, the monitoring and the manifests
# make test-fuzz           fuzz each parser
# make bench               time Pagoda, or the server at URL
# make install, deb        install under PREFIX, or write a Debian package
# make bundle              pack PROGRAMS with their libraries for another machine
#
# docs/internals/development.md describes the variables.

# Only the command line sets these: other tools export such names with meanings of their own.
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
ARGS =
URL =
WORKLOADS =
BUILD = build
CUDA = auto
VULKAN = auto
PREFIX = /usr/local
MARKED = /usr/share/javascript/marked/marked.min.js
DOMPURIFY = /usr/share/nodejs/dompurify/dist/purify.js

CFLAGS ?= -O2 -g
NVCCFLAGS ?= -O3
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pagoda
VENV := $(CACHE)/venv/bin
PYTHON = $(VENV)/python
DEVICE = $(shell [ -n "$$(deploy/find-cuda.sh $(CUDA))" ] && nvidia-smi -L >/dev/null 2>&1 \
    && echo cuda || echo cpu)

UNIT_TESTS := $(patsubst tests/unit/%/,test-%,$(sort $(dir $(wildcard tests/unit/*/*.c))))
DRIVERS := $(patsubst tests/e2e/drivers/%.c,driver-%,$(wildcard tests/e2e/drivers/*.c))
BENCHES := $(patsubst tests/bench/%.c,bench-%,$(wildcard tests/bench/*.c))
FUZZERS := $(patsubst tests/fuzz/targets/%.c,fuzz-%,$(wildcard tests/fuzz/targets/*.c))
PROGRAMS = pagoda $(UNIT_TESTS) $(DRIVERS) $(BENCHES)

# A -j on the command line wins over this one.
ifeq ($(MAKELEVEL),0)
MAKEFLAGS += -j$(shell nproc)
endif
MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:
.SECONDEXPANSION:

# Tasks. They run one at a time, and build in a second make, which sees what set-up installed.

TASKS := run install deb test test-sanitizers test-models test-vulkan test-clients test-deploy test-fuzz \
    test-replicas lint format bench clean
.PHONY: all programs bundle tidy $(TASKS) FORCE
ifneq ($(filter $(TASKS),$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif

all: $(BUILD)/pagoda

programs: $(PROGRAMS:%=$(BUILD)/%)

bundle: $(PROGRAMS:%=$(BUILD)/%)
	@deploy/bundle.sh $(BUILD)/bundle $^

set-up-%: FORCE
	@deploy/setup.sh $* $(CUDA) $(VULKAN)

# A newer compiler's new warning must not keep a user from running.
run: set-up-build
	@$(MAKE) C_STRICT= CUDA_STRICT=
	@exec $(BUILD)/pagoda serve "$(patsubst ~/%,$(HOME)/%,$(MODEL))" $(ARGS)

install: set-up-build
	@$(MAKE) C_STRICT= CUDA_STRICT=
	@deploy/package/install.sh $(BUILD)/pagoda "$(patsubst ~/%,$(HOME)/%,$(PREFIX))" "$(DESTDIR)"

# A package must not look for libraries in the home of whoever built it.
deb: set-up-build set-up-deb
	@$(MAKE) C_STRICT= CUDA_STRICT= CUBLAS_FOLDER=/usr/local/cuda/lib64 CARDS='89 100 120'
	@deploy/package/deb.sh $(BUILD)/pagoda $(BUILD)

test: set-up-build set-up-test
	@$(MAKE) programs
	@tests/run.sh $(BUILD) $(PYTHON) $(DEVICE)

# Sanitizers provoke false warnings, so only the optimised build heeds any.
test-sanitizers: set-up-build set-up-test
	@$(MAKE) programs BUILD=$(BUILD)/asan CUDA=0 VULKAN=0 C_STRICT=-w \
	    CFLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	@$(MAKE) programs PROGRAMS='pagoda driver-parrot' BUILD=$(BUILD)/tsan CUDA=0 VULKAN=0 C_STRICT=-w \
	    CFLAGS='-O1 -g1 -fsanitize=thread'
	@tests/run.sh $(BUILD) $(PYTHON) sanitizers

test-models: set-up-build set-up-test
	@$(MAKE) programs PROGRAMS='pagoda $(DRIVERS)'
	@PAGODA_TEST_BUILD=$(BUILD) PAGODA_TEST_DEVICE=$(DEVICE) \
	    $(PYTHON) -m pytest --quiet -ra tests/models $(ARGS)

test-vulkan: set-up-vulkan set-up-build set-up-test
	@$(MAKE) programs PROGRAMS='pagoda test-kernels'
	@tests/run.sh $(BUILD) $(PYTHON) vulkan

test-clients: set-up-build set-up-clients
	@$(MAKE) programs PROGRAMS='pagoda driver-parrot'
	@PAGODA_TEST_BUILD=$(BUILD) $(PYTHON) -m pytest --quiet -ra tests/clients $(ARGS)

test-replicas: set-up-build set-up-test set-up-postgres
	@$(MAKE) programs PROGRAMS='pagoda driver-parrot'
	@PAGODA_TEST_BUILD=$(BUILD) $(PYTHON) -m pytest --quiet -ra tests/replicas $(ARGS)

test-deploy: set-up-build set-up-test set-up-postgres set-up-deb set-up-deploy
	@$(MAKE) programs PROGRAMS='pagoda driver-parrot'
	@PAGODA_TEST_BUILD=$(BUILD) PATH="$(CACHE)/prometheus/usr/bin:$$PATH" \
	    $(PYTHON) -m pytest --quiet -ra tests/deploy $(ARGS)

test-fuzz: set-up-build set-up-test set-up-fuzz
	@$(MAKE) programs PROGRAMS='$(FUZZERS)' BUILD=$(BUILD)/fuzz CUDA=0 VULKAN=0 C_STRICT=-w CC=clang \
	    CFLAGS='-O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
	@PAGODA_TEST_BUILD=$(BUILD)/fuzz $(PYTHON) -m pytest --quiet -rP tests/fuzz $(ARGS)

FOLDERS = $(wildcard config kvcache scheduler kernels engine server tests)
C_FILES = $(sort $(shell find $(FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'))
TIDY_FILES = $(filter-out $(if $(TOOLKIT),,kernels/cuda/%) $(if $(VULKAN_SDK),,kernels/vulkan/%), \
    $(filter %.c,$(C_FILES)))

lint: set-up-build set-up-lint
	@clang-format-14 --dry-run --Werror $(C_FILES)
	@$(PYTHON) tests/check_includes.py $(C_FILES)
	@$(VENV)/ruff check .
	@$(VENV)/ruff format --check .
	@$(VENV)/mypy tests/check_includes.py tests/bench
	@shellcheck .ci/run deploy/*.sh $(addprefix deploy/package/,*sh postinst prerm) tests/*.sh
	@$(MAKE) --keep-going tidy

tidy: $$(addprefix tidy/,$$(TIDY_FILES))

tidy/%: FORCE
	@echo "  tidy  $*"
	@report=$$(clang-tidy-14 --quiet $* -- $(C_OPTIONS) $(C_STRICT) 2>&1) \
	    || { echo "$$report"; false; }

format: set-up-lint
	@clang-format-14 -i $(C_FILES)
	@$(VENV)/ruff check --quiet --fix-only .
	@$(VENV)/ruff format --quiet .

ifdef URL
bench: set-up-bench
	@$(PYTHON) tests/bench/load.py $(URL) $(WORKLOADS) $(ARGS)
else
bench: set-up-build set-up-bench
	@$(MAKE) programs PROGRAMS='pagoda $(BENCHES)'
	@PAGODA_TEST_BUILD=$(BUILD) PAGODA_TEST_DEVICE=$(DEVICE) \
	    $(PYTHON) -m tests.bench.run $(WORKLOADS) $(ARGS)
endif

clean:
	$(RM) -r $(BUILD)

# Sources and flags.

LIBRARIES := libuv libmicrohttpd jansson libpcre2-8 libutf8proc libcurl gnutls sqlite3 libpq \
    yaml-0.1 libpng libjpeg libwebp libwebpdemux
SOURCES := $(sort $(shell find config kvcache scheduler kernels engine server -name '*.c' \
    -not -path 'kernels/cuda/*' -not -path 'kernels/vulkan/*' -not -path server/commands/main.c 2>/dev/null))
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o)

C_OPTIONS := -std=c11 -D_GNU_SOURCE -I. -pthread -Wall -Wextra -Wshadow -Wstrict-prototypes \
    -Wmissing-prototypes -Wvla $(shell pkg-config --cflags $(LIBRARIES) 2>/dev/null)
C_STRICT := -Werror
CUDA_OPTIONS := -std=c++17 -I. -DPAGODA_CUDA -Xcompiler=-Wall,-Wextra
CUDA_STRICT := -Werror=all-warnings -Xcompiler=-Werror
HOPPER := -gencode=arch=compute_90a,code=sm_90a
# Other cards run a file's oldest machine code, or compile its PTX as they start. The package has
# machine code for each of CARDS too.
machine_code = -gencode=arch=compute_$(1),code=sm_$(1)
portable = $(foreach card,$(sort $(1) $(CARDS)),$(call machine_code,$(card))) \
    -gencode=arch=compute_$(1),code=compute_$(1)
OTHER_CARDS = $(if $(filter %_hopper,$*),,$(call portable,$(if $(filter %_ada,$*),89,80)))
# RPATH, unlike RUNPATH, also serves the libraries that a bundled library needs.
LINK_OPTIONS := -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/lib' \
    $(shell pkg-config --libs $(LIBRARIES) 2>/dev/null) -lgif -pthread -lm -ldl

CUDA_SOURCES := $(sort $(wildcard kernels/cuda/*/*.cu))
TOOLKIT := $(if $(CUDA_SOURCES),$(shell deploy/find-cuda.sh $(CUDA)))
ifeq ($(filter auto pypi 0,$(CUDA)),)
$(error CUDA=$(CUDA): expected auto, pypi or 0)
endif
ifneq ($(TOOLKIT),)
TOOLKIT_LIB := $(firstword $(wildcard $(TOOLKIT)/lib64 $(TOOLKIT)/lib))
CUBLAS_FOLDER = $(TOOLKIT_LIB)
# These take longest, so they start first.
OBJECTS := $(CUDA_SOURCES:%=$(BUILD)/%.o) $(OBJECTS) \
    $(patsubst %.c,$(BUILD)/%.o,$(sort $(wildcard kernels/cuda/*.c kernels/cuda/*/*.c)))
C_OPTIONS += -DPAGODA_CUDA -isystem $(TOOLKIT)/include
# Neither libcuda nor cuBLASLt is linked, so the program starts on a machine that lacks them.
LINK_OPTIONS += -L$(TOOLKIT_LIB) -Wl,-rpath,$(CUBLAS_FOLDER) -lcudart_static -lstdc++ -lrt
endif

ifeq ($(filter auto 0,$(VULKAN)),)
$(error VULKAN=$(VULKAN): expected auto or 0)
endif
# A folder that has bin/glslc and the headers, and then "cooperative" if they are new enough.
VULKAN_SDK := $(if $(filter auto,$(VULKAN)),$(shell deploy/find-vulkan.sh))
ifneq ($(VULKAN_SDK),)
SHADERS := $(basename $(notdir $(wildcard kernels/vulkan/shaders/*.comp)))
SHADERS := $(filter-out flash_attention,$(SHADERS)) \
    $(if $(word 2,$(VULKAN_SDK)),gemm_f16 gemm_bf16 flash_attention_f16 flash_attention_bf16)
OBJECTS += $(patsubst %.c,$(BUILD)/%.o,$(sort $(wildcard kernels/vulkan/*.c kernels/vulkan/*/*.c)))
# The loader is not linked either.
VULKAN_OPTIONS := -DPAGODA_VULKAN $(if $(word 2,$(VULKAN_SDK)),-DPAGODA_VULKAN_COOPERATIVE) \
    -DSPIRV_FOLDER='"$(BUILD)/spirv"' -I$(BUILD)/spirv/include
endif

COMPILE_C = $(CC) $(CFLAGS) $(C_OPTIONS)
COMPILE_CUDA = $(TOOLKIT)/bin/nvcc $(NVCCFLAGS) $(CUDA_OPTIONS)
LINK = $(CC) $(CFLAGS) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(LINK_OPTIONS)

# A .flags file changes only when its text does, so another flag or one source fewer rebuilds
# what it touches and no more.
$(BUILD)/c.flags: TEXT = $(COMPILE_C)
$(BUILD)/cuda.flags: TEXT = $(COMPILE_CUDA) $(HOPPER) $(OTHER_CARDS)
$(BUILD)/vulkan.flags: TEXT = $(VULKAN_SDK)
$(BUILD)/link.flags: TEXT = $(LDFLAGS) $(LINK_OPTIONS) $(OBJECTS)
%.flags: FORCE
	@mkdir -p $(@D)
	@text='$(subst ','\'',$(TEXT))'; echo "$$text" | cmp -s - $@ || echo "$$text" >$@

# Objects.

$(BUILD)/%.o: %.c $(BUILD)/c.flags
	@mkdir -p $(@D)
	@echo "  cc    $<"
	@$(COMPILE_C) $(C_STRICT) -MMD -MP -c $< -o $@

# The assembler embeds these, which the compiler's list of dependencies misses.
$(BUILD)/server/page/page.o: $(wildcard server/page/*) $(MARKED) $(DOMPURIFY)
$(BUILD)/server/page/page.o tidy/server/page/page.c: private C_OPTIONS += \
    -DMARKED='"$(MARKED)"' -DDOMPURIFY='"$(DOMPURIFY)"'
$(BUILD)/server/tenants/postgres_schema.o: server/tenants/postgres_schema.sql

# The SDK's folder may hold other libraries' headers too, so only its own are linked in.
VULKAN_USERS := kernels/device.c tests/unit/kernels/vulkan_test.c \
    $(wildcard kernels/vulkan/*.c kernels/vulkan/*/*.c)
$(VULKAN_USERS:%.c=$(BUILD)/%.o) $(VULKAN_USERS:%=tidy/%): private C_OPTIONS += $(VULKAN_OPTIONS)
$(VULKAN_USERS:%.c=$(BUILD)/%.o) $(VULKAN_USERS:%=tidy/%): $(BUILD)/spirv/include
$(BUILD)/spirv/include: $(BUILD)/vulkan.flags
	@$(RM) -r $@; mkdir -p $@
	@$(if $(VULKAN_SDK),ln -s $(addprefix $(firstword $(VULKAN_SDK))/include/,vulkan vk_video) $@)
$(BUILD)/kernels/vulkan/runtime/pipelines.o: $(SHADERS:%=$(BUILD)/spirv/%.spv)

SHADER_INPUTS := $(wildcard kernels/vulkan/shaders/*.glsl) kernels/vulkan/shaders/arguments.h \
    $(BUILD)/spirv/include
define compile_shader
@echo "  glslc $@"
@$(firstword $(VULKAN_SDK))/bin/glslc --target-env=vulkan1.3 $(1) $< -o $@
endef
$(BUILD)/spirv/%.spv: kernels/vulkan/shaders/%.comp $(SHADER_INPUTS)
	$(compile_shader)
$(BUILD)/spirv/%_f16.spv: kernels/vulkan/shaders/%.comp $(SHADER_INPUTS)
	$(call compile_shader,-DCOOPERATIVE_F16)
$(BUILD)/spirv/%_bf16.spv: kernels/vulkan/shaders/%.comp $(SHADER_INPUTS)
	$(call compile_shader,-DCOOPERATIVE_BF16)

$(BUILD)/%.cu.o: %.cu $(BUILD)/cuda.flags
	@mkdir -p $(@D)
	@echo "  nvcc  $<"
	@$(COMPILE_CUDA) $(CUDA_STRICT) $(HOPPER) $(OTHER_CARDS) -MMD -MP -c $< -o $@

$(BUILD)/libpagoda.a: $(OBJECTS) $(BUILD)/link.flags
	@$(RM) $@
	@$(AR) qcs $@ $(OBJECTS)

-include $(wildcard $(OBJECTS:.o=.d) $(addprefix $(BUILD)/,server/commands/main.d tests/*/*.d tests/*/*/*.d))

# Programs.

define link
@echo "  link  $@"
@$(LINK) $(1) -o $@
endef

$(BUILD)/pagoda: $(BUILD)/server/commands/main.o $(BUILD)/libpagoda.a
	$(link)

unit_objects = $(patsubst %.c,$(BUILD)/%.o,$(wildcard tests/unit/$(1)/*.c))
$(BUILD)/test-%: $$(call unit_objects,$$*) $(BUILD)/libpagoda.a
	$(call link,-lcriterion)
$(BUILD)/test-scheduler: $(BUILD)/tests/unit/kvcache/audit.o

# A driver stands in for each function of the library that it names in a WRAP.
wraps = $(shell sed -n 's/^WRAP(\(.*\));$$/-Wl,--wrap=\1/p' tests/e2e/drivers/$(1).c)
$(BUILD)/driver-%: $(BUILD)/tests/e2e/drivers/%.o $(BUILD)/libpagoda.a
	$(call link,$(call wraps,$*))

$(BUILD)/bench-%: $(BUILD)/tests/bench/%.o $(BUILD)/libpagoda.a
	$(link)

FUZZ_LINK_OPTIONS := -fsanitize=fuzzer -Wl,--wrap=mmap,--wrap=munmap
$(BUILD)/fuzz-%: $(BUILD)/tests/fuzz/targets/%.o \
    $(patsubst %.c,$(BUILD)/%.o,$(wildcard tests/fuzz/*.c)) $(BUILD)/libpagoda.a
	$(call link,$(FUZZ_LINK_OPTIONS))
