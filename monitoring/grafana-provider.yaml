apiVersion: 1
providers:
  - name: raypipe
    type: file
    options:
      path: /dashboards
      foldersFromFilesStructure: true
