# For the Gateway API Inference Extension and llm-d, which supply this kind and the endpoint picker.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: pagoda
spec:
  selector:
    matchLabels: {app: pagoda}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: pagoda-epp
    port: {number: 9002}
