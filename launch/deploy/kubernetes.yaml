# One model on two hosts of eight GPUs. docs/guide/deploying.md has the image and the two Secrets.
# The coordinator starts the workers over ssh, as on plain hosts, so it can also restart them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gramline
data:
  hostfile: |
    gramline-worker-0.gramline-worker slots=8
    gramline-worker-1.gramline-worker slots=8
  ssh_config: |
    Port 2222
    BatchMode yes
    ConnectTimeout 10
    IdentityFile /run/secrets/ssh/client
    HostKeyAlias gramline-worker
    UserKnownHostsFile /run/secrets/ssh/known_hosts
    StrictHostKeyChecking yes
  sshd_config: |
    Port 2222
    PidFile none
    HostKey /run/secrets/ssh/host
    AuthorizedKeysFile /run/secrets/ssh/client.pub
    AuthenticationMethods publickey
    DisableForwarding yes
    UsePAM no
    # A Secret's folder is writable by all, though its mount is read-only.
    StrictModes no
---
# Every pod sees the checkpoint at the same path.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gramline-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gramline-worker
spec:
  clusterIP: None
  selector: {app: gramline, role: worker}
  ports:
    - {name: ssh, port: 2222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gramline-worker
spec:
  serviceName: gramline-worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: gramline, role: worker}
  template:
    metadata:
      labels: {app: gramline, role: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod's first process then reaps the workers whose parent has gone.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 100
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sshd
          image: registry.example.com/gramline:0.1.0
          command: [/usr/sbin/sshd, -D, -e, -f, /etc/gramline/sshd_config]
          ports:
            - {name: ssh, containerPort: 2222}
          readinessProbe:
            tcpSocket: {port: ssh}
          lifecycle:
            # The workers must outlast the coordinator's drain.
            preStop:
              exec:
                command: [sh, -c, "while pidof gramline; do sleep 1; done"]
          resources:
            requests: {cpu: 16, memory: 128Gi}
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/gramline}
            - {name: ssh, mountPath: /run/secrets/ssh}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: settings, configMap: {name: gramline}}
        - name: ssh
          secret:
            secretName: gramline-ssh
            defaultMode: 288 # 0440
            items: [{key: host, path: host}, {key: client.pub, path: client.pub}]
        - {name: models, persistentVolumeClaim: {claimName: gramline-models}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gramline
spec:
  replicas: 1
  # Two coordinators would compete for the same GPUs.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: gramline, role: coordinator}
  template:
    metadata:
      labels: {app: gramline, role: coordinator}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # As a pod's first process, the coordinator would not see SIGTERM during a download.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: registry.example.com/gramline:0.1.0
          args:
            - serve
            - meituan-longcat/LongCat-Flash-Lite
            - --device=cuda
            - --workers=16
            - --hostfile=/etc/gramline/hostfile
            - --listen=0.0.0.0:50051
            - --http=0.0.0.0:8000
            - --metrics=0.0.0.0:9400
            - --token-file=/run/secrets/gramline/token
            - --grace=60
            - --log-format=json
          env:
            - {name: HF_HOME, value: /models}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: gramline, key: hf-token, optional: true}
            - {name: OMPI_MCA_plm_rsh_args, value: -F /etc/gramline/ssh_config}
            # Only the coordinator has the client's key, so it logs in to every host itself.
            - {name: OMPI_MCA_plm_rsh_no_tree_spawn, value: "1"}
            - {name: OMPI_MCA_orte_keep_fqdn_hostnames, value: "1"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9400}
          # /live answers while the model downloads and loads, and while workers restart.
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 8, memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/gramline}
            - {name: token, mountPath: /run/secrets/gramline}
            - {name: ssh, mountPath: /run/secrets/ssh}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: settings, configMap: {name: gramline}}
        - name: token
          secret: {secretName: gramline, defaultMode: 288, items: [{key: token, path: token}]}
        - name: ssh
          secret:
            secretName: gramline-ssh
            defaultMode: 288
            items: [{key: client, path: client}, {key: known_hosts, path: known_hosts}]
        - {name: models, persistentVolumeClaim: {claimName: gramline-models}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: gramline
spec:
  selector: {app: gramline, role: coordinator}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
---
# MPI and NCCL do not authenticate their peers, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gramline-job
spec:
  podSelector:
    matchLabels: {app: gramline}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: gramline}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gramline-clients
spec:
  podSelector:
    matchLabels: {app: gramline, role: coordinator}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 8000}, {port: 9400}]
