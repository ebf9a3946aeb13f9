name: paths-filter
description: A stand-in for the action of this name.
inputs:
  filters: {description: filters}
outputs:
  suite-gpu:
    description: Whether the filter of that name matches.
    value: ${{ steps.own.outputs.matched }}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_FILTERS: ${{ inputs.filters }}
      run: |
        # It knows one filter, and only globs that a shell pattern matches in the same way.
        matched=false
        while read -r dash glob; do
          case $CHANGED in $glob) [ "$dash" != - ] || matched=true ;; esac
        done <<<"$INPUT_FILTERS"
        echo "matched=$matched" >>"$GITHUB_OUTPUT"
