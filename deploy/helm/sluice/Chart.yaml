apiVersion: v2
name: sluice
description: Shares each GPU between a server and the jobs that yield to it
type: application
version: 0.1.0
appVersion: 0.1.0
