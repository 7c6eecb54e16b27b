apiVersion: v2
name: poolhub-manager
description: The optional part of poolhub in the cloud, and the rights that pools need
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
