#include <gnutls/gnutls.h>

#include "config/base/file.h"
#include "server/base/limits.h"
#include "server/http/connection.h"

static gnutls_datum_t datum_of(const Bytes *text) {
    return (gnutls_datum_t){(unsigned char *)text->data, (unsigned)text->length};
}

Status tls_read(const char *chain_path, const char *key_path, TlsIdentity *identity, Error *error) {
    key_path = key_path != NULL ? key_path : chain_path;
    TRY(file_read_text(chain_path, MEBIBYTE, &identity->chain, error));
    TRY(file_read_text(key_path, MEBIBYTE, &identity->key, error));
    // The daemon would only fail to start, and not say why.
    gnutls_certificate_credentials_t trial = NULL;
    INVARIANT(gnutls_certificate_allocate_credentials(&trial) == 0);
    gnutls_datum_t chain = datum_of(&identity->chain);
    gnutls_datum_t key = datum_of(&identity->key);
    int result = gnutls_certificate_set_x509_key_mem(trial, &chain, &key, GNUTLS_X509_FMT_PEM);
    gnutls_certificate_free_credentials(trial);
    if (result < 0) {
        return error_set(error, STATUS_INVALID,
                         "%s and %s must be a certificate and its unencrypted key, in PEM: %s",
                         chain_path, key_path, gnutls_strerror(result));
    }
    return STATUS_OK;
}
