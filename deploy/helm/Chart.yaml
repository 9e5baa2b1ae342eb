apiVersion: v2
name: baton
description: Serves Kimi K3 to coding agents on separate prefill and decode pools
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
