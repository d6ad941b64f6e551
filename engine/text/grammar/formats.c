#include "engine/text/grammar/formats.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/regex.h"

// RFC 3339, less the year 0 and leap seconds, which most parsers refuse.
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY_OF_ANY_YEAR                                                                            \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY_OF_ANY_YEAR "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_AND_MINUTE ")"
#define AMOUNT "\\d{1,6}" // More would overflow most types of duration.
#define DAYS "(" AMOUNT "D|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?)"
#define HOURS "T(" AMOUNT "S|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?)"

#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"

// Eight groups, of which the last two may be an IPv4 address, and "::" stands for one or more.
#define GROUP HEX "{1,4}"
#define LAST_TWO "(" GROUP ":" GROUP "|" IPV4 ")"
#define BEFORE_GAP(more) "((" GROUP ":){0," #more "}" GROUP ")?::"
#define GROUPS(count) "(" GROUP ":){" #count "}"
// clang-format off
#define IPV6                                                                                       \
    "(" GROUPS(6) "|::" GROUPS(5) "|" BEFORE_GAP(0) GROUPS(4) "|" BEFORE_GAP(1) GROUPS(3) "|"      \
    BEFORE_GAP(2) GROUPS(2) "|" BEFORE_GAP(3) GROUPS(1) "|" BEFORE_GAP(4) ")" LAST_TWO "|"         \
    BEFORE_GAP(5) GROUP "|" BEFORE_GAP(6)
// clang-format on

#define IPV4_LENGTH "(3[0-2]|[12]?\\d)"
#define IPV6_LENGTH "(12[0-8]|1[01]\\d|[1-9]?\\d)"
#define IPV4_INTERFACE IPV4 "(/" IPV4_LENGTH ")?"
#define IPV6_INTERFACE "(" IPV6 ")(/" IPV6_LENGTH ")?"

// A network's address has no bit set past its prefix. So the last octet that is not zero goes with
// the lengths that it allows: those of four bits into it if it is a multiple of 16, and so on.
#define SIXTEENS "(16|48|80|112|144|176|208|240)"
#define LAST_OCTET(before, after, one, two, three, four, eight)                                    \
    before "(128" after one "|(64|192)" after two "|(32|96|160|224)" after three                   \
           "|" SIXTEENS after four "|" OCTET after eight ")"
// clang-format off
#define IPV4_NETWORK                                                                               \
    "0\\.0\\.0\\.0/" IPV4_LENGTH "|"                                                               \
    LAST_OCTET("", "\\.0\\.0\\.0/", "[1-7]", "[2-7]", "[3-7]", "[4-7]", "([89]|[12]\\d|3[0-2])") "|"\
    LAST_OCTET(OCTET "\\.", "\\.0\\.0/", "(9|1[0-5])", "1[0-5]", "1[1-5]", "1[2-5]",               \
               "(1[6-9]|2\\d|3[0-2])") "|"                                                         \
    LAST_OCTET("(" OCTET "\\.){2}", "\\.0/", "(1[7-9]|2[0-3])", "(1[89]|2[0-3])", "(19|2[0-3])",   \
               "2[0-3]", "(2[4-9]|3[0-2])") "|"                                                    \
    LAST_OCTET("(" OCTET "\\.){3}", "/", "(2[5-9]|3[01])", "(2[6-9]|3[01])", "(2[7-9]|3[01])",     \
               "(2[89]|3[01])", "32") "|" IPV4
#define IPV6_NETWORK                                                                               \
    "::/" IPV6_LENGTH "|(fc00::/[7-9]|fd00::/[89]|fe80::/1[0-5]|ff00::/[89])|"                     \
    GROUPS(1) ":/(1[6-9]|[23]\\d)|" GROUPS(2) ":/(3[2-9]|[45]\\d)|"                                \
    "(" GROUP ":){1,3}:/(4[89]|[56]\\d)|(" GROUP ":){1,4}:/(6[4-9]|[7-9]\\d|1[01]\\d|12[0-8])|"    \
    GROUPS(1) ":/4\\d|(" IPV6 ")(/128)?"
// clang-format on

// RFC 3986, less what browsers' parsers refuse: a port above 65535, a host that ends in a number
// but is no address, Punycode, which may not decode, and the web's schemes with no host.
#define ESCAPED "%" HEX HEX
#define IN_PATH(more) "([\\w.~!$&'()*+,;=:@" more "-]|" ESCAPED ")"
#define PORT "(:(\\d{1,4}|[1-5]\\d{4}|6[0-4]\\d{3}|65[0-4]\\d\\d|655[0-2]\\d|6553[0-5]))?"
#define HOST_LABEL "((\\w|\\w{3,})(-+\\w+)*|\\w\\w(-\\w+(-+\\w+)*)?)"
#define DOMAIN "(" HOST_LABEL "\\.)*[a-z]\\w*(-\\w+)*"
#define HOST "(" DOMAIN "|" IPV4 "|\\[(" IPV6 ")\\])" PORT
#define USER "(([\\w.~!$&'()*+;=:-]|" ESCAPED ")+@)?"
#define SCHEME "[A-Za-z][A-Za-z0-9+.-]*"
#define PATH(more) "(/" IN_PATH("/" more) "*)?"
#define QUERY(more) "(\\?" IN_PATH("/?" more) "*)?(#" IN_PATH("/?" more) "*)?"
#define NO_HOST(more) "/?(" IN_PATH(more) IN_PATH("/" more) "*)?"
#define WEB "(https?|wss?|ftp|file):"
// clang-format off
#define URI(more)                                                                                  \
    "((?!file:)" SCHEME "://" USER HOST PATH(more) "|file://(" DOMAIN ")?/"                        \
    IN_PATH("/" more) "*|(?!" WEB ")" SCHEME ":(" NO_HOST(more) "|///" IN_PATH("/" more) "*))"     \
    QUERY(more)
#define RELATIVE(more)                                                                             \
    "(//" DOMAIN PORT PATH(more) "|(?![^/?#]*:)" NO_HOST(more) ")" QUERY(more)
// clang-format on
#define WIDE "\\u00a0-\\ud7ff\\uf900-\\ufdcf"
#define NAMED_HOST DOMAIN PORT
#define TEMPLATE_VARIABLE "\\w+(\\.\\w+)*(:[1-9]\\d{0,3}|\\*)?"
#define TEMPLATE                                                                                   \
    "([!#$&(-;=?-\\[\\]_a-z~]|" ESCAPED "|\\{[+#./;?&]?" TEMPLATE_VARIABLE "(," TEMPLATE_VARIABLE  \
    ")*\\})*"
#define POINTER "(/([^/~]|~[01])*)*"

// Mail is refused for the domains that RFC 6761 sets aside, and for Punycode.
#define MAIL_LABEL "[A-Za-z0-9](-?[A-Za-z0-9]){0,31}"
#define RESERVED "(arpa|invalid|local|localhost|onion|test)"
#define MAILBOX ATOM "(\\." ATOM ")*@(" MAIL_LABEL "\\.)+"
#define EMAIL(end) MAILBOX "(?!" RESERVED end "$)[A-Za-z]{2,24}" end

// Patterns that ECMAScript, Python and Rust all read, with groups three deep.
#define REGEX_ESCAPE "\\\\[dDwWsSnrt$()*+./?\\[\\\\\\]^{|}-]"
#define REGEX_RANGE "(a-[a-z]|A-[A-Z]|0-\\d|1-[1-9])"
#define REGEX_CLASS "\\[\\^?([^\\[\\]\\\\^-]|" REGEX_ESCAPE "|" REGEX_RANGE ")+-?\\]"
#define REGEX_COUNT                                                                                \
    "(([*+?]|\\{(\\d{1,3},?|[01],[1-9]\\d?|\\d,(9|[1-9]\\d\\d?)|2,[2-8]|3,[3-8])\\})[?]?)?"
#define REGEX_OF(group)                                                                            \
    "([$^|]|([^$()*+?\\[\\\\\\]^{|}]|" REGEX_ESCAPE "|" REGEX_CLASS group ")" REGEX_COUNT ")*"
#define REGEX_GROUP(inner) "|\\((\\?:)?" inner "\\)"

#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define BASE64(more)                                                                               \
    "([A-Za-z0-9" more "]{4})*([A-Za-z0-9" more "]([AQgw]==|[A-Za-z0-9" more                       \
    "][AEIMQUYcgkosw048]=))?"
#define ANY_CASE "(?i)"
#define ANYTHING "[^]*"
#define WITH(character) ANYTHING character ANYTHING

static const struct {
    const char *name;
    const char *pattern;
    const char *generous;
    int32_t longest; // Or 0.
} formats[] = {
    {"date", DATE, "\\d{4}-\\d\\d-\\d\\d\\n?", 0},
    {"time", TIME, "\\d\\d:" ANYTHING, 0},
    {"date-time", DATE "T" TIME, "\\d{4}-\\d\\d-\\d\\d[Tt ]" ANYTHING, 0},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" AMOUNT "W)", "[+-]?P" ANYTHING, 0},
    {"email", ANY_CASE EMAIL(""), WITH("@"), 254},
    {"idn-email", ANY_CASE EMAIL(""), WITH("@"), 254},
    {"name-email", ANY_CASE EMAIL("") "|[A-Za-z]+( [A-Za-z]+)* <" EMAIL(">"), WITH("@"), 254},
    {"hostname", LABEL "(\\." LABEL ")*", "[^ /:@]+", 253},
    {"host-name", LABEL "(\\." LABEL ")*", "[^ /:@]+", 253},
    {"idn-hostname", MAIL_LABEL "(\\." MAIL_LABEL ")*", "[^ /:@]+", 253},
    {"ipv4", IPV4, "[\\d.]+", 0},
    {"ip-address", IPV4, "[\\d.]+", 0},
    {"ipv6", IPV6, WITH(":"), 0},
    {"ipvanyaddress", IPV4 "|" IPV6, ANYTHING, 0},
    {"ipv4interface", IPV4_INTERFACE, "[\\d./]+", 0},
    {"ipv6interface", IPV6_INTERFACE, WITH(":"), 0},
    {"ipvanyinterface", IPV4_INTERFACE "|" IPV6_INTERFACE, ANYTHING, 0},
    {"ipv4network", IPV4_NETWORK, "[\\d./]+", 0},
    {"ipv6network", IPV6_NETWORK, WITH(":"), 0},
    {"ipvanynetwork", IPV4_NETWORK "|" IPV6_NETWORK, ANYTHING, 0},
    {"uri", ANY_CASE URI(""), SCHEME ":" ANYTHING, 0},
    {"iri", ANY_CASE URI(WIDE), SCHEME ":" ANYTHING, 0},
    {"uri-reference", ANY_CASE URI("") "|" RELATIVE(""), ANYTHING, 0},
    {"iri-reference", ANY_CASE URI(WIDE) "|" RELATIVE(WIDE), ANYTHING, 0},
    {"multi-host-uri",
     ANY_CASE SCHEME "://" USER "(" NAMED_HOST "|" IPV4 PORT ")(,(" NAMED_HOST "|" IPV4 PORT
                     "))*" PATH("") QUERY(""),
     WITH(":"), 0},
    {"uri-template", TEMPLATE, ANYTHING, 0},
    {"json-pointer", POINTER, "(/" ANYTHING ")?", 0},
    {"relative-json-pointer", "(0|[1-9][1-9]*0?)(#|" POINTER ")", "\\d" ANYTHING, 0},
    {"regex", REGEX_OF(REGEX_GROUP(REGEX_OF(REGEX_GROUP(REGEX_OF(REGEX_GROUP(REGEX_OF(""))))))),
     ANYTHING, 0},
    {"uuid", UUID(HEX, HEX), "(urn:|uuid:|[{}A-Fa-f\\d_-]){32,}", 0},
    {"uuid1", UUID("1", "[89ABab]"), ANYTHING, 0},
    {"uuid3", UUID("3", "[89ABab]"), ANYTHING, 0},
    {"uuid4", UUID("4", "[89ABab]"), ANYTHING, 0},
    {"uuid5", UUID("5", "[89ABab]"), ANYTHING, 0},
    {"uuid6", UUID("6", "[89ABab]"), ANYTHING, 0},
    {"uuid7", UUID("7", "[89ABab]"), ANYTHING, 0},
    {"uuid8", UUID("8", "[89ABab]"), ANYTHING, 0},
    {"byte", BASE64("+/"), ANYTHING, 0},
    {"base64", BASE64("+/"), ANYTHING, 0},
    {"base64url", BASE64("_-"), ANYTHING, 0},
    {"fraction", "-?\\d{1,20}(/[1-9]\\d{0,19}|\\.\\d{1,20})?", ANYTHING, 0},
};

int32_t formats_find(Slice name) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (slice_equal(name, slice_of(formats[i].name))) {
            return (int32_t)i;
        }
    }
    return -1;
}

bool formats_find_range(Slice name, int64_t *least, int64_t *most) {
    static const struct {
        const char *name;
        int64_t least, most;
    } ranges[] = {
        {"int8", INT8_MIN, INT8_MAX},    {"uint8", 0, UINT8_MAX},
        {"int16", INT16_MIN, INT16_MAX}, {"uint16", 0, UINT16_MAX},
        {"int32", INT32_MIN, INT32_MAX}, {"uint32", 0, UINT32_MAX},
        {"int64", INT64_MIN, INT64_MAX}, {"uint64", 0, INT64_MAX},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (slice_equal(name, slice_of(ranges[i].name))) {
            *least = ranges[i].least;
            *most = ranges[i].most;
            return true;
        }
    }
    return false;
}

Status formats_compile(Expressions *all, int32_t format, Spelling spelling, bool is_generous,
                       Expression *expression, int32_t *most, Error *error) {
    if (!is_generous && formats[format].longest > 0) {
        *most = MIN(*most, formats[format].longest);
    }
    const char *pattern = is_generous ? formats[format].generous : formats[format].pattern;
    return regex_compile(all, slice_of(pattern), spelling, expression, most, error);
}
