apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sites.poolhub.io
spec:
  group: poolhub.io
  scope: Cluster
  names: {plural: sites, singular: site, kind: Site, listKind: SiteList}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Connection, type: string, jsonPath: .status.connection}
        - {name: Since, type: date, jsonPath: .status.since}
        - {name: Members, type: integer, jsonPath: .status.members}
        - {name: Up, type: integer, jsonPath: .status.up}
        - {name: Dead, type: integer, jsonPath: .status.dead}
        - {name: Offline-Ready, type: integer, jsonPath: .status.offlineReady}
        - {name: Leader, type: string, jsonPath: .status.leader}
      schema:
        openAPIV3Schema:
          type: object
          description: One pool of nodes, as poolhub-manager sees it. The manager makes, updates and deletes it.
          properties:
            status:
              type: object
              properties:
                pool: {type: string, description: The value of the members' pool label.}
                connection:
                  type: string
                  description: >-
                    Connected; Relayed, if a member reaches the cloud through a peer; or Cut, if the cloud hears no member.
                since: {type: string, format: date-time, description: When the connection became what it is.}
                members: {type: integer, description: The Nodes that have the pool's label.}
                up: {type: integer, description: The members that the cloud hears or a peer sees. Absent while cut.}
                dead: {type: integer, description: The members that their peers find dead. Absent while cut.}
                offlineReady: {type: integer, description: The members that would survive a reboot offline.}
                leader: {type: string, description: The hub that leads the pool. A split pool has several.}
                nodes:
                  type: array
                  description: Up to 100 members, and first those that are not up.
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      state:
                        type: string
                        description: >-
                          Up; Relayed; Unheard, if only its peers see it; Dead, if they find it so; or Unknown.
                      offlineReady: {type: boolean, description: The doctor's last verdict.}
                      version: {type: string, description: Of its hub.}
                conditions:
                  type: array
                  description: Connected, MembersUp, OfflineReady and ReportsValid.
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
