#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/words.h"
#include "engine/text/jinja/parser.h"

Lexer jinja_lexer_start(Run *run, Slice source) {
    run->line = 1;
    for (size_t at = 0; at < source.length;) {
        int32_t character = 0;
        ssize_t length = utf8proc_iterate((const uint8_t *)source.data + at,
                                          (ssize_t)(source.length - at), &character);
        if (length < 0 || character == 0) {
            jinja_fail(run, "not UTF-8 text");
        }
        run->line += character == '\n';
        at += (size_t)length;
    }
    if (source.length > 0 && source.data[source.length - 1] == '\n') {
        source.length--;
    }
    return (Lexer){.run = run, .source = jinja_borrow(source, false), .line = 1};
}

// The byte `ahead` of the lexer, or NUL past the end.
static int peek(const Lexer *lexer, size_t ahead) {
    size_t at = lexer->at + ahead;
    return at < lexer->source.length ? (unsigned char)lexer->source.data[at] : '\0';
}

static bool is_one_of(int byte, const char *bytes) {
    return byte != '\0' && strchr(bytes, byte) != NULL;
}

static void advance(Lexer *lexer, size_t count) {
    for (; count > 0; count--) {
        lexer->line += lexer->source.data[lexer->at++] == '\n';
    }
}

static bool sees(const Lexer *lexer, size_t ahead, const char *text) {
    while (*text != '\0' && peek(lexer, ahead) == *text) {
        ahead++;
        text++;
    }
    return *text == '\0';
}

static void skip_space(Lexer *lexer) {
    size_t next = lexer->at;
    while (next < lexer->source.length &&
           jinja_is_space(jinja_next_character(lexer->source, &next))) {
        advance(lexer, next - lexer->at);
    }
}

static bool at_tag(const Lexer *lexer) {
    return peek(lexer, 0) == '{' && is_one_of(peek(lexer, 1), "{%#");
}

// Reads up to the next tag, and drops the white space that the tag claims.
static String read_text(Lexer *lexer) {
    size_t start = lexer->at;
    while (peek(lexer, 0) != '\0' && !at_tag(lexer)) {
        advance(lexer, 1);
    }
    String text = jinja_substring(lexer->run, lexer->source, start, lexer->at);
    String stripped = jinja_strip(lexer->run, text, NULL, SIDE_RIGHT);
    if (peek(lexer, 2) == '-') {
        return stripped;
    }
    if (is_one_of(peek(lexer, 1), "%#") && peek(lexer, 2) != '+') {
        for (size_t end = lexer->at + 1; end-- > start + stripped.length;) {
            if (end == 0 || lexer->source.data[end - 1] == '\n') {
                return jinja_substring(lexer->run, lexer->source, start, end);
            }
        }
    }
    return text;
}

// Takes `closer` if it comes next, with its - or + and the white space that it claims.
static bool take_closer(Lexer *lexer, const char *closer) {
    bool is_block = closer[0] != '}';
    int sign = is_one_of(peek(lexer, 0), is_block ? "-+" : "-") ? peek(lexer, 0) : 0;
    if (!sees(lexer, sign != 0, closer)) {
        return false;
    }
    advance(lexer, sign != 0 ? 3 : 2);
    if (sign == '-') {
        skip_space(lexer);
    } else if (sign == 0 && is_block && peek(lexer, 0) == '\n') {
        advance(lexer, 1);
    }
    return true;
}

static void skip_comment(Lexer *lexer) {
    while (!take_closer(lexer, "#}")) {
        if (peek(lexer, 0) == '\0') {
            jinja_fail(lexer->run, "a comment is not closed");
        }
        advance(lexer, 1);
    }
}

// Reads from `least` to `most` digits, as the number of a character.
static int32_t read_code(Lexer *lexer, int base, size_t least, size_t most) {
    char digits[9] = "";
    size_t count = 0;
    while (count < most &&
           is_one_of(peek(lexer, 0), base == 8 ? "01234567" : "0123456789abcdefABCDEF")) {
        digits[count++] = (char)peek(lexer, 0);
        advance(lexer, 1);
    }
    long code = strtol(digits, NULL, base);
    if (count < least || code > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code)) {
        jinja_fail(lexer->run, "an escape in a string names no character");
    }
    return (int32_t)code;
}

// Reads what follows a backslash. As in Python, an unknown escape keeps its backslash.
static int32_t read_escape(Lexer *lexer) {
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    int letter = peek(lexer, 0);
    if (is_one_of(letter, letters)) {
        advance(lexer, 1);
        return meanings[strchr(letters, letter) - letters];
    }
    if (is_one_of(letter, "xuU")) {
        size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        advance(lexer, 1);
        return read_code(lexer, 16, digits, digits);
    }
    if (letter == 'N') {
        jinja_lack(lexer->run, "the escape \\N");
    }
    return is_one_of(letter, "01234567") ? read_code(lexer, 8, 1, 3) : '\\';
}

// Strings that follow one another are one string.
static Value read_string(Lexer *lexer) {
    String string = {0};
    while (is_one_of(peek(lexer, 0), "'\"")) {
        int quote = peek(lexer, 0);
        for (advance(lexer, 1); peek(lexer, 0) != quote;) {
            if (peek(lexer, 0) == '\0') {
                jinja_fail(lexer->run, "a string is not closed");
            }
            if (sees(lexer, 0, "\\\n")) {
                advance(lexer, 2);
                continue;
            }
            size_t next = lexer->at;
            int32_t character = jinja_next_character(lexer->source, &next);
            advance(lexer, next - lexer->at);
            character = character == '\\' ? read_escape(lexer) : character;
            jinja_append_character(lexer->run, &string, character, false);
        }
        advance(lexer, 1);
        skip_space(lexer);
    }
    // Without its room, which renderings on several threads would otherwise write to.
    return STRING(jinja_borrow(jinja_bytes(string), false));
}

static size_t after_digits(const Lexer *lexer, size_t ahead) {
    while (isdigit(peek(lexer, ahead))) {
        ahead++;
    }
    return ahead;
}

static Value read_number(Lexer *lexer) {
    const char *start = lexer->source.data + lexer->at;
    size_t digits = after_digits(lexer, 0);
    size_t length = digits;
    if (start[-1] != '.') { // In `rows.0.1`, both numbers are indices.
        if (peek(lexer, length) == '.' && isdigit(peek(lexer, length + 1))) {
            length = after_digits(lexer, length + 1);
        }
        size_t exponent = length + (is_one_of(peek(lexer, length + 1), "-+") ? 2 : 1);
        if (is_one_of(peek(lexer, length), "eE") && isdigit(peek(lexer, exponent))) {
            length = after_digits(lexer, exponent);
        }
    }
    const char *spelling = memcpy(jinja_allocate(lexer->run, length + 1, 1), start, length);
    advance(lexer, length);
    errno = 0;
    Value number =
        length == digits ? INTEGER(strtoll(spelling, NULL, 10)) : FLOAT(strtod(spelling, NULL));
    if (number.kind == VALUE_FLOAT ? isinf(number.real) : errno == ERANGE) {
        jinja_fail(lexer->run, "a number is too large");
    }
    return number;
}

static void read_symbol(Lexer *lexer) {
    const char pair[] = {(char)peek(lexer, 0), (char)peek(lexer, 1)};
    if (words_have("== != <= >= // **", (Slice){pair, sizeof pair})) {
        advance(lexer, 2);
        return;
    }
    int symbol = peek(lexer, 0);
    lexer->open_brackets += is_one_of(symbol, "([{") - is_one_of(symbol, ")]}");
    size_t next = lexer->at;
    jinja_next_character(lexer->source, &next);
    advance(lexer, next - lexer->at);
}

static Token next_inside_tag(Lexer *lexer) {
    skip_space(lexer);
    Token token = {.kind = TOKEN_SYMBOL, .line = lexer->line};
    lexer->run->line = lexer->line;
    size_t start = lexer->at;
    int first = peek(lexer, 0);
    if (lexer->open_brackets == 0 && take_closer(lexer, lexer->closer)) {
        token.spelling = slice_of(lexer->closer);
        lexer->closer = NULL;
        return token;
    }
    if (first == '\0') {
        token.kind = TOKEN_END;
    } else if (isdigit(first) || is_one_of(first, "'\"")) {
        token.kind = TOKEN_LITERAL;
        token.value = isdigit(first) ? read_number(lexer) : read_string(lexer);
    } else if (isalpha(first) || first == '_') {
        token.kind = TOKEN_NAME;
        while (isalnum(peek(lexer, 0)) || peek(lexer, 0) == '_') {
            advance(lexer, 1);
        }
    } else {
        read_symbol(lexer);
    }
    token.spelling = (Slice){lexer->source.data + start, lexer->at - start};
    return token;
}

static Token next_outside_tag(Lexer *lexer) {
    while (peek(lexer, 0) != '\0') {
        int line = lexer->line;
        lexer->run->line = line;
        if (!at_tag(lexer)) {
            return (Token){.kind = TOKEN_TEXT, .value = STRING(read_text(lexer)), .line = line};
        }
        Slice opener = {lexer->source.data + lexer->at, 2};
        advance(lexer, is_one_of(peek(lexer, 2), "-+") ? 3 : 2);
        if (opener.data[1] != '#') {
            lexer->closer = opener.data[1] == '%' ? "%}" : "}}";
            return (Token){.kind = TOKEN_SYMBOL, .spelling = opener, .line = line};
        }
        skip_comment(lexer);
    }
    return (Token){.kind = TOKEN_END, .line = lexer->line};
}

Token jinja_lexer_next(Lexer *lexer) {
    return lexer->closer != NULL ? next_inside_tag(lexer) : next_outside_tag(lexer);
}
