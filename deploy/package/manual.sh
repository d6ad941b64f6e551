#!/usr/bin/env bash
# manual.sh PROGRAM: prints the man page. Its commands and flags are those of the program's help.
set -euo pipefail
program=$1

escape() {
    sed -E 's/\\/\\e/g; s/-/\\-/g'
}

# A flag's line, and the lines that continue it, become a tagged paragraph.
format_flags() {
    sed -nE 's/^  (\\-[a-z\\-]+)( [A-Z.|]+)? +/.TP\n\\fB\1\\fI\2\\fR\n\\\&/p; s/^ {3,}/\\\&/p'
}

cat <<END
.TH PAGODA 1 $(date -u -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}" +%F) "$("$program" --version)"
.SH NAME
pagoda \- serve a language model to many tenants
.SH SYNOPSIS
.B pagoda
.IR COMMAND " ..."
.SH COMMANDS
END
"$program" --help | sed -nE 's/^  ([a-z]+( [a-z]+)?)  .*/\1/p' | while read -ra command; do
    help=$("$program" "${command[@]}" --help | escape)
    sed -nE '1s/^Usage: (.*)/.SS "\1"/p; 3p' <<<"$help"
    flags=$(format_flags <<<"$help")
    if [[ $flags == "${flags_of_serve-}" ]]; then
        echo 'It takes the flags of serve.'
    else
        echo "$flags"
    fi
    : "${flags_of_serve:=$flags}"
done
cat <<'END'
.SH ENVIRONMENT
Each flag of \fBserve\fR is also a variable, such as \fBPAGODA_MAX_MODEL_LEN\fR,
and a key in the JSON or YAML file that \fB\-\-config\fR names.
A flag wins over the environment, which wins over the file.
\fBVLLM_API_KEY\fR and \fBLLAMA_API_KEY\fR stand for \fB\-\-api\-key\fR where that is not given.
vLLM's other flags and variables are obeyed, passed over with a line in the log, or refused by name.
Downloads honour \fBHF_HOME\fR, \fBHF_TOKEN\fR, \fBHF_ENDPOINT\fR and \fBHF_HUB_OFFLINE\fR.
.SH FILES
.TP
.IR /etc/pagoda/pagoda.json ", " /etc/pagoda/tenants.json
The settings and the tenants of \fBpagoda.service\fR.
.TP
.I /var/lib/pagoda/usage.db
Its ledger.
.SH EXIT STATUS
0 on success, which includes a server that a signal stopped, and 1 on failure.
.SH SEE ALSO
The full manual is in \fIshare/doc/pagoda/\fR, under the prefix of the installation.
END
