steps: 7
batch:
  rows: 2
  length: 16
system:
  precision: fp32
  parallel: fsdp
teacher:
  model: conversion-v1/teacher
to: hybrid
text:
  tokens: 128
  share: 1.0
report:
  tokens: 2048
  passkey_lengths:
  - 96
  passkeys: 1
  context: 16
