BUILD ?= build
LIBRARIES := libuv libmicrohttpd jansson libpcre2-8 libutf8proc libcurl gnutls sqlite3
CFLAGS ?= -O2 -g
override CFLAGS += -std=c11 -D_GNU_SOURCE -I. -MMD -MP -pthread -Wall -Wextra -Wshadow \
    -Wstrict-prototypes -Wmissing-prototypes -Wvla -Werror $(shell pkg-config --cflags $(LIBRARIES))
LDLIBS := $(shell pkg-config --libs $(LIBRARIES)) -pthread -lm -ldl

SOURCES := $(filter-out server/main.c,$(shell find config kvcache scheduler kernels engine server \
    -name '*.c' -not -path 'kernels/cuda/*' 2>/dev/null))

$(BUILD)/pagoda: $(BUILD)/server/main.o $(BUILD)/libpagoda.a
	$(CC) $(CFLAGS) $^ $(LDLIBS) -o $@

$(BUILD)/libpagoda.a: $(SOURCES:%.c=$(BUILD)/%.o)
	$(RM) $@ && $(AR) rcs $@ $^

# One test program for each folder of tests/unit.
.SECONDEXPANSION:
unit_objects = $(patsubst %.c,$(BUILD)/%.o,$(wildcard tests/unit/$(1)/*.c))
$(BUILD)/test-%: $$(call unit_objects,$$*) $(BUILD)/libpagoda.a
	$(CC) $(CFLAGS) $^ $(LDLIBS) -lcriterion -o $@

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -c $< -o $@

.SECONDARY:
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)

$(BUILD)/driver-%: $(BUILD)/tests/e2e/drivers/%.o $(BUILD)/libpagoda.a
	$(CC) $(CFLAGS) $^ $(LDLIBS) -o $@
