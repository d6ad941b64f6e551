# docker build --tag vllm-router:0.1.17 - <deploy/container/router.Dockerfile
FROM python:3.11-slim-bookworm
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 10001:10001
ENTRYPOINT ["python", "-m", "vllm_router.launch_router"]
