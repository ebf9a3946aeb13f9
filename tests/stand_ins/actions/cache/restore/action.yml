name: restore
description: A stand-in for actions/cache/restore. Unlike GitHub, it shows every branch's caches.
inputs:
  path: {description: path}
  key: {description: key}
  restore-keys: {description: prefixes}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_PATH: ${{ inputs.path }}
        INPUT_KEYS: ${{ inputs.key }} ${{ inputs.restore-keys }}
      run: |
        # As on GitHub, a cache is found only by the path that it was saved with.
        version=$(echo "$INPUT_PATH" | cksum | cut -d' ' -f1)
        mkdir -p "$INPUT_PATH"
        for prefix in $INPUT_KEYS; do
          newest=$(ls -td "$STORE/$version+${prefix//\//+}"* 2>/dev/null | head -1 || true)
          [ -z "$newest" ] || exec cp -RT "$newest" "$INPUT_PATH"
        done
