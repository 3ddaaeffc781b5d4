apiVersion: 1
datasources:
  - name: Prometheus  # the name that Ray's dashboard asks for
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    isDefault: true
