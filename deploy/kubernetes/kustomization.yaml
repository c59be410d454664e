# See docs/deployment.md for the secret to create first and the values to change.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: worldengine
resources: [storage.yml, redis.yml, api.yml, worker.yml]
images:
  - name: worldengine-server
    newName: registry.example.com/worldengine-server
    newTag: 0.1.0
