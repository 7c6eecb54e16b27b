//! Field tables for the few kinds that the hub converts between protobuf and JSON.

use super::Kind;

/// The fields of one protobuf message.
pub type Message = &'static [Field];

/// A field's protobuf number, its JSON name, and how its value is converted.
pub struct Field {
    pub number: u64,
    pub name: &'static str,
    pub value: Type,
    pub presence: Presence,
}

/// How a value is written in protobuf and in JSON.
#[derive(Clone, Copy)]
pub enum Type {
    Text,
    Int,
    Bool,
    Time,
    MicroTime,
    IntOrString,
    /// JSON inside field 1 of a message.
    EmbeddedJson,
    Nested(Message),
}

/// When JSON shows a field. Protobuf carries Go's zero values, which JSON mostly omits.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    /// Unless it is the zero value.
    NonZero,
    /// Whenever protobuf has it: a pointer, or a required field.
    Present,
    List,
    /// A list that is `null` when empty.
    ListOrNull,
    Map,
}

use {Presence::*, Type::*};

macro_rules! message {
    ($($number:literal $name:literal $value:expr, $presence:expr;)*) => {
        &[$(Field { number: $number, name: $name, value: $value, presence: $presence }),*]
    };
}

/// `None` for a kind that the hub cannot convert.
pub fn of(kind: &Kind) -> Option<Message> {
    Some(match (&*kind.api_version, &*kind.name) {
        ("v1", "Service") => SERVICE,
        ("v1", "Status") => STATUS,
        ("discovery.k8s.io/v1", "EndpointSlice") => ENDPOINT_SLICE,
        ("coordination.k8s.io/v1", "Lease") => LEASE,
        ("authentication.k8s.io/v1", "TokenRequest") => TOKEN_REQUEST,
        ("storage.k8s.io/v1", "CSINode") => CSI_NODE,
        _ => return None,
    })
}

/// Any kind, of which only the metadata is read.
pub const METADATA_ONLY: Message = message! { 1 "metadata" Nested(METADATA), Present; };

/// An ObjectMeta.
pub const METADATA: Message = message! {
    1 "name" Text, NonZero;
    2 "generateName" Text, NonZero;
    3 "namespace" Text, NonZero;
    4 "selfLink" Text, NonZero;
    5 "uid" Text, NonZero;
    6 "resourceVersion" Text, NonZero;
    7 "generation" Int, NonZero;
    8 "creationTimestamp" Time, NonZero;
    9 "deletionTimestamp" Time, Present;
    10 "deletionGracePeriodSeconds" Int, Present;
    11 "labels" Text, Map;
    12 "annotations" Text, Map;
    13 "ownerReferences" Nested(OWNER_REFERENCE), List;
    14 "finalizers" Text, List;
    17 "managedFields" Nested(MANAGED_FIELDS), List;
};

const OWNER_REFERENCE: Message = message! {
    5 "apiVersion" Text, Present;
    1 "kind" Text, Present;
    3 "name" Text, Present;
    4 "uid" Text, Present;
    6 "controller" Bool, Present;
    7 "blockOwnerDeletion" Bool, Present;
};

const MANAGED_FIELDS: Message = message! {
    1 "manager" Text, NonZero;
    2 "operation" Text, NonZero;
    3 "apiVersion" Text, NonZero;
    4 "time" Time, Present;
    6 "fieldsType" Text, NonZero;
    7 "fieldsV1" EmbeddedJson, Present;
    8 "subresource" Text, NonZero;
};

const STATUS: Message = message! {
    1 "metadata" Nested(&[]), Present;
    2 "status" Text, NonZero;
    3 "message" Text, NonZero;
    4 "reason" Text, NonZero;
    5 "details" Nested(message! {
        1 "name" Text, NonZero;
        2 "group" Text, NonZero;
        3 "kind" Text, NonZero;
        4 "causes" Nested(message! { 1 "reason" Text, NonZero; 2 "message" Text, NonZero; }), List;
    }), Present;
    6 "code" Int, NonZero;
};

/// A Service, without its metadata and status.
pub const SERVICE_SPEC_ONLY: Message = message! { 2 "spec" Nested(SERVICE_SPEC), Present; };

const SERVICE: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    2 "spec" Nested(SERVICE_SPEC), Present;
    3 "status" Nested(message! {
        1 "loadBalancer" Nested(message! { 1 "ingress" Nested(INGRESS), List; }), Present;
        2 "conditions" Nested(CONDITION), List;
    }), Present;
};

const SERVICE_SPEC: Message = message! {
    1 "ports" Nested(SERVICE_PORT), List;
    2 "selector" Text, Map;
    3 "clusterIP" Text, NonZero;
    18 "clusterIPs" Text, List;
    4 "type" Text, NonZero;
    5 "externalIPs" Text, List;
    7 "sessionAffinity" Text, NonZero;
    8 "loadBalancerIP" Text, NonZero;
    9 "loadBalancerSourceRanges" Text, List;
    10 "externalName" Text, NonZero;
    11 "externalTrafficPolicy" Text, NonZero;
    12 "healthCheckNodePort" Int, NonZero;
    13 "publishNotReadyAddresses" Bool, NonZero;
    14 "sessionAffinityConfig" Nested(message! {
        1 "clientIP" Nested(message! { 1 "timeoutSeconds" Int, Present; }), Present;
    }), Present;
    19 "ipFamilies" Text, List;
    17 "ipFamilyPolicy" Text, Present;
    20 "allocateLoadBalancerNodePorts" Bool, Present;
    21 "loadBalancerClass" Text, Present;
    22 "internalTrafficPolicy" Text, Present;
    23 "trafficDistribution" Text, Present;
};

const SERVICE_PORT: Message = message! {
    1 "name" Text, NonZero;
    2 "protocol" Text, NonZero;
    6 "appProtocol" Text, Present;
    3 "port" Int, Present;
    4 "targetPort" IntOrString, Present;
    5 "nodePort" Int, NonZero;
};

const INGRESS: Message = message! {
    1 "ip" Text, NonZero;
    2 "hostname" Text, NonZero;
    3 "ipMode" Text, Present;
    4 "ports" Nested(message! {
        1 "port" Int, Present;
        2 "protocol" Text, Present;
        3 "error" Text, Present;
    }), List;
};

const CONDITION: Message = message! {
    1 "type" Text, Present;
    2 "status" Text, Present;
    3 "observedGeneration" Int, NonZero;
    4 "lastTransitionTime" Time, Present;
    5 "reason" Text, Present;
    6 "message" Text, Present;
};

const ENDPOINT_SLICE: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    4 "addressType" Text, Present;
    2 "endpoints" Nested(ENDPOINT), ListOrNull;
    3 "ports" Nested(SLICE_PORT), ListOrNull;
};

/// An EndpointSlice, without its metadata.
pub const SLICE_CONTENTS: Message = ENDPOINT_SLICE.split_at(1).1;

/// One port of an EndpointSlice.
pub const SLICE_PORT: Message = message! {
    1 "name" Text, Present;
    2 "protocol" Text, Present;
    3 "port" Int, Present;
    4 "appProtocol" Text, Present;
};

/// One endpoint of an EndpointSlice.
pub const ENDPOINT: Message = message! {
    1 "addresses" Text, ListOrNull;
    2 "conditions" Nested(message! {
        1 "ready" Bool, Present;
        2 "serving" Bool, Present;
        3 "terminating" Bool, Present;
    }), Present;
    3 "hostname" Text, Present;
    4 "targetRef" Nested(OBJECT_REFERENCE), Present;
    5 "deprecatedTopology" Text, Map;
    6 "nodeName" Text, Present;
    7 "zone" Text, Present;
    8 "hints" Nested(message! {
        1 "forZones" Nested(NAMED), List;
        2 "forNodes" Nested(NAMED), List;
    }), Present;
};

/// Without its metadata.
pub const ENDPOINTS: Message = message! {
    2 "subsets" Nested(message! {
        1 "addresses" Nested(ENDPOINT_ADDRESS), List;
        2 "notReadyAddresses" Nested(ENDPOINT_ADDRESS), List;
        3 "ports" Nested(message! {
            1 "name" Text, NonZero;
            2 "port" Int, Present;
            3 "protocol" Text, NonZero;
            4 "appProtocol" Text, Present;
        }), List;
    }), List;
};

const ENDPOINT_ADDRESS: Message = message! {
    1 "ip" Text, Present;
    3 "hostname" Text, NonZero;
    4 "nodeName" Text, Present;
    2 "targetRef" Nested(OBJECT_REFERENCE), Present;
};

/// The part of a Pod that its endpoints follow.
pub const POD_REACH: Message = message! {
    3 "status" Nested(message! {
        2 "conditions" Nested(message! { 1 "type" Text, Present; 2 "status" Text, Present; }), List;
        6 "podIP" Text, NonZero;
        12 "podIPs" Nested(message! { 1 "ip" Text, Present; }), List;
    }), Present;
};

/// The part of a Pod that an amendment is about.
pub const POD_AMENDED: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    3 "status" Nested(message! { 2 "conditions" Nested(POD_CONDITION), List; }), Present;
};

/// One of a Pod's conditions.
pub const POD_CONDITION: Message = message! {
    1 "type" Text, NonZero;
    7 "observedGeneration" Int, NonZero;
    2 "status" Text, NonZero;
    3 "lastProbeTime" Time, NonZero;
    4 "lastTransitionTime" Time, NonZero;
    5 "reason" Text, NonZero;
    6 "message" Text, NonZero;
};

/// The part of a Node that an amendment is about.
pub const NODE_AMENDED: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    3 "status" Nested(message! { 4 "conditions" Nested(NODE_CONDITION), List; }), Present;
};

/// One of a Node's conditions.
pub const NODE_CONDITION: Message = message! {
    1 "type" Text, NonZero;
    2 "status" Text, NonZero;
    3 "lastHeartbeatTime" Time, NonZero;
    4 "lastTransitionTime" Time, NonZero;
    5 "reason" Text, NonZero;
    6 "message" Text, NonZero;
};

/// The field of a review's status that says yes or no. A TokenReview has the first name, and the others the second.
pub const REVIEW_STATUS: Message = message! {
    1 "authenticated" Bool, NonZero;
    1 "allowed" Bool, NonZero;
};

const NAMED: Message = message! { 1 "name" Text, Present; };

const OBJECT_REFERENCE: Message = message! {
    1 "kind" Text, NonZero;
    2 "namespace" Text, NonZero;
    3 "name" Text, NonZero;
    4 "uid" Text, NonZero;
    5 "apiVersion" Text, NonZero;
    6 "resourceVersion" Text, NonZero;
    7 "fieldPath" Text, NonZero;
};

/// An Event of the core group, as far as kubectl shows it.
pub const CORE_EVENT: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    2 "involvedObject" Nested(OBJECT_REFERENCE), Present;
    3 "reason" Text, NonZero;
    4 "message" Text, NonZero;
    5 "source" Nested(message! { 1 "component" Text, NonZero; 2 "host" Text, NonZero; }), Present;
    6 "firstTimestamp" Time, NonZero;
    7 "lastTimestamp" Time, NonZero;
    8 "count" Int, NonZero;
    9 "type" Text, NonZero;
    10 "eventTime" MicroTime, NonZero;
    11 "series" Nested(EVENT_SERIES), Present;
    14 "reportingComponent" Text, NonZero;
    15 "reportingInstance" Text, NonZero;
};

/// The same for an Event of `events.k8s.io`.
pub const EVENT: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    2 "eventTime" MicroTime, NonZero;
    3 "series" Nested(EVENT_SERIES), Present;
    4 "reportingController" Text, NonZero;
    5 "reportingInstance" Text, NonZero;
    7 "reason" Text, NonZero;
    8 "regarding" Nested(OBJECT_REFERENCE), Present;
    10 "note" Text, NonZero;
    11 "type" Text, NonZero;
};

const EVENT_SERIES: Message = message! { 1 "count" Int, NonZero; 2 "lastObservedTime" MicroTime, NonZero; };

const LEASE: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    2 "spec" Nested(message! {
        1 "holderIdentity" Text, Present;
        2 "leaseDurationSeconds" Int, Present;
        3 "acquireTime" MicroTime, Present;
        4 "renewTime" MicroTime, Present;
        5 "leaseTransitions" Int, Present;
        6 "strategy" Text, Present;
        7 "preferredHolder" Text, Present;
    }), Present;
};

const TOKEN_REQUEST: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    2 "spec" Nested(message! {
        1 "audiences" Text, ListOrNull;
        4 "expirationSeconds" Int, Present;
        3 "boundObjectRef" Nested(message! {
            1 "kind" Text, NonZero;
            2 "apiVersion" Text, NonZero;
            3 "name" Text, NonZero;
            4 "uid" Text, NonZero;
        }), Present;
    }), Present;
    3 "status" Nested(message! {
        1 "token" Text, Present;
        2 "expirationTimestamp" Time, Present;
    }), Present;
};

const CSI_NODE: Message = message! {
    1 "metadata" Nested(METADATA), Present;
    2 "spec" Nested(message! {
        1 "drivers" Nested(message! {
            1 "name" Text, Present;
            2 "nodeID" Text, Present;
            3 "topologyKeys" Text, ListOrNull;
            4 "allocatable" Nested(message! { 1 "count" Int, Present; }), Present;
        }), ListOrNull;
    }), Present;
};
