# Passes if the folder holds just the expected files, with the expected contents.
grep -r '' | LC_ALL=C sort | diff - "$RLLM_TESTS/expected"
