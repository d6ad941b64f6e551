#include "config/base/base64.h"

#include <gnutls/gnutls.h>
#include <limits.h>
#include <string.h>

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
