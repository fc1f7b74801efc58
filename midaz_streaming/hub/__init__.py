"""An optional app that delivers events to tenants' webhooks, AWS resources and pull feeds."""
