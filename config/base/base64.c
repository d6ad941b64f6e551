#include "config/base/base64.h"

#include <gnutls/gnutls.h>
#include <limits.h>
#include <string.h>

#include "config/base/status.h"

bool base64_decode(Slice text, Bytes *bytes) {
    // GnuTLS would take a dash for the end of a PEM block, and drop the rest.
    if (text.length == 0 || text.length > INT_MAX || memchr(text.data, '-', text.length) != NULL) {
        return false;
    }
    gnutls_datum_t encoded = {(unsigned char *)text.data, (unsigned)text.length};
    gnutls_datum_t decoded;
    if (gnutls_base64_decode2(&encoded, &decoded) != 0) {
        return false;
    }
    bytes_append(bytes, decoded.data, decoded.size);
    gnutls_free(decoded.data);
    return true;
}

void base64_encode(Slice data, Bytes *text) {
    gnutls_datum_t plain = {(unsigned char *)data.data, (unsigned)data.length};
    gnutls_datum_t encoded;
    INVARIANT(data.length <= INT_MAX && gnutls_base64_encode2(&plain, &encoded) == 0);
    bytes_append(text, encoded.data, encoded.size);
    gnutls_free(encoded.data);
}
