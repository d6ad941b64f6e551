# The metric must reach the custom metrics API, as through prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pagoda
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: pagoda}
  minReplicas: 3
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    # The queue is empty whenever there is enough room, so replicas are given up slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
