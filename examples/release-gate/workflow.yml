name: Release gate
on: [push, pull_request]
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: OWNER/quantledger@COMMIT
        with:
          receipt: receipt.json
          key: me.pub
          plan: audit.toml
          artifacts: hf://owner/model-GGUF@main
