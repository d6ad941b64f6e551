#include "config/origins.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static const char separators[] = ", \t\r\n\"'";

// Takes the next origin off the front of `*list`, and gives an empty one at its end. Brackets are
// the list's own only where they stand apart, since an IPv6 address has some too.
static Slice take_origin(const char **list) {
    Slice origin;
    do {
        *list += strspn(*list, separators);
        origin = (Slice){*list, strcspn(*list, separators)};
        *list += origin.length;
    } while (origin.length > 0 && strspn(origin.data, "[]") == origin.length);
    // An address copied from a browser ends in a slash, and the origin that it sends does not.
    origin.length -= origin.length > 1 && origin.data[origin.length - 1] == '/';
    return origin;
}

static bool is_wildcard(Slice origin) {
    return slice_equal(origin, slice_of("*"));
}

static bool is_origin(Slice origin) {
    size_t scheme = strcspn(origin.data, ":[*");
    size_t host = scheme + strlen("://");
    return scheme > 0 && host < origin.length && strncmp(origin.data + scheme, "://", 3) == 0 &&
           strcspn(origin.data + host, "/?#*@") >= origin.length - host;
}

Status origins_parse(const Option *option, const char *text, void *field, Error *error) {
    const char *rest = text;
    for (Slice origin = take_origin(&rest); origin.length > 0; origin = take_origin(&rest)) {
        if (!is_wildcard(origin) && !is_origin(origin)) {
            return error_set(error, STATUS_INVALID,
                             "an origin is * or as in https://chat.example:8443, not '%.*s'",
                             (int)origin.length, origin.data);
        }
    }
    return option_parse_text(option, text, field, error);
}

bool origins_include(const char *list, const char *origin) {
    list = list != NULL ? list : "";
    for (Slice one = take_origin(&list); one.length > 0; one = take_origin(&list)) {
        if (is_wildcard(one) ||
            (one.length == strlen(origin) && strncasecmp(one.data, origin, one.length) == 0)) {
            return true;
        }
    }
    return false;
}

HostName origins_host(Slice origin) {
    HostName whole;
    snprintf(whole.text, sizeof whole.text, "%.*s", (int)origin.length, origin.data);
    const char *start = strstr(whole.text, "://");
    start = start != NULL ? start + strlen("://") : whole.text;
    bool bracketed = *start == '[';
    start += bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ": \t");
    length -= length > 0 && start[length - 1] == '.';
    HostName host = {0};
    for (size_t i = 0; i < length; i++) {
        host.text[i] = (char)tolower((unsigned char)start[i]);
    }
    return host;
}

bool origins_include_host(const char *list, const HostName *host) {
    list = list != NULL ? list : "";
    for (Slice one = take_origin(&list); one.length > 0; one = take_origin(&list)) {
        if (is_wildcard(one) || strcmp(origins_host(one).text, host->text) == 0) {
            return true;
        }
    }
    return false;
}

bool origins_is_loopback(const char *host) {
    struct in_addr four;
    struct in6_addr six;
    return strcasecmp(host, "localhost") == 0 ||
           (inet_pton(AF_INET, host, &four) == 1 && ntohl(four.s_addr) >> 24 == IN_LOOPBACKNET) ||
           (inet_pton(AF_INET6, host, &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six));
}
