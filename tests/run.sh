#!/usr/bin/env bash
# Sets up, builds, and runs every test: the C programs with CTest, then the rest with pytest.
# Arguments go to CMake, such as -DGRAMLINE_SANITIZE=ON. GRAMLINE_BUILD names another build folder.
# CTEST_FLAGS and PYTEST_ADDOPTS can choose among the tests.
# --quick, as the first argument, leaves out the kernel tables of the emulated GPU and the tests that
# wait out a deadline, and runs every fifth of the other end-to-end tests.
set -euo pipefail
cd "$(dirname "$0")/.."
GRAMLINE_BUILD=$(realpath -m "${GRAMLINE_BUILD:-build}")
export GRAMLINE_BUILD
reports=$GRAMLINE_BUILD/reports
rm -rf "$reports"
read -ra ctest_flags <<<"${CTEST_FLAGS:-}"
pytest_flags=()
if [[ ${1:-} == --quick ]]; then
    shift
    ctest_flags+=(--exclude-regex kernel_table_emulated)
    pytest_flags+=(--thin=5 -m "not slow")
fi

tests/setup.sh
CMAKE_GENERATOR=Ninja cmake -S . -B "$GRAMLINE_BUILD" --log-level=WARNING -DGRAMLINE_TESTS=ON "$@"
cmake --build "$GRAMLINE_BUILD" --parallel "$(nproc)"

mkdir "$reports"
status=0
ctest --test-dir "$GRAMLINE_BUILD" --parallel "$(nproc)" --output-on-failure --no-tests=error \
    --output-junit "$reports/ctest.xml" "${ctest_flags[@]}" || status=1
# These tests spend much of their time waiting for processes, so they get more than the cores.
.venv/bin/pytest --quiet --numprocesses "$(($(nproc) < 8 ? $(nproc) + 1 : 8))" --dist loadfile \
    --junit-xml "$reports/pytest.xml" "${pytest_flags[@]}" || status=1
.venv/bin/python tests/count_results.py "$reports"/*.xml || status=1
exit "$status"
