//! Checks what members write, and hands it to the back end with the guards that fence it.

use bytes::Bytes;
use http::{Method, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use serde_json::Value;

use super::{
    backend::{Change, Guard},
    leases::Leases,
    parameter,
    storage::Storage,
};
use crate::{
    api::{
        Accept, Encoding, Field, Malformed, Object, Part, Resource, Status, Target, Verb,
        list::List,
        proto,
        response::{self, Body},
        transcode, watch,
    },
    listener::read_whole,
    pool::protocol::{CORRECTIONS_PATH, MIRROR_PATH, Record, SYNC_LEASE, UPLOAD_PATH},
    upstream::Reply,
};

/// Of one Lease.
pub const LEASE_LIMIT: usize = 64 << 10;
const CORRECTIONS_LIMIT: usize = 1 << 20;
const UPLOAD_LIMIT: usize = 32 << 20;
const RESOURCE_LIMIT: usize = 64;
const NO_DRY_RUN: &str = "the coordinator does not support dryRun";

fn check_leads(storage: &Storage, node: &str) -> Result<Guard, Status> {
    let refusal = || Status::forbidden("only the holder of the election's Lease may write this");
    storage.state.leases.is_led_by(node).then(|| Guard::Leads(node.into())).ok_or_else(refusal)
}

/// Creates, updates or deletes a Lease for `node`. `check` may refuse the key and the record that would be stored.
pub async fn write_lease(
    storage: &Storage,
    node: &str,
    target: &Target,
    head: &Parts,
    body: &[u8],
    check: impl FnOnce(&str, &Record) -> Result<(), Status>,
) -> Result<Response<Body>, Status> {
    let leases = &storage.state.leases;
    let lease = match (target.verb, target.name.is_empty(), target.namespace.is_empty()) {
        (Verb::Create, true, false) | (Verb::Update, false, false) => Some(transcode::decode(encoding(head)?, body)?),
        (Verb::Delete, false, false) => None,
        _ => return Err(Status::method_not_allowed()),
    };
    if target.parameter("dryRun").is_some() {
        return Err(Status::bad_request(NO_DRY_RUN));
    }
    let name = lease.as_ref().and_then(|lease| lease["metadata"]["name"].as_str()).unwrap_or(&target.name).to_owned();
    let key = Object::key_of(&target.namespace, &name);
    if Leases::peer_named_by(&key).is_some_and(|owner| owner != node) {
        return Err(Status::forbidden("only a node itself may write its peer Lease"));
    }
    storage.backend.catch_up().await?;
    let is_sync = (&*target.namespace, &*name) == (SYNC_LEASE.namespace, SYNC_LEASE.name);
    let mut guards = Vec::from_iter(is_sync.then(|| check_leads(storage, node)).transpose()?);
    let (code, mut stands, (guard, change)) = match lease {
        Some(lease) => {
            let (lease, version) = leases.prepare(target, lease)?;
            check(&key, &Record::of(&lease))?;
            let write =
                (Guard::LeaseAt { key: key.clone(), version }, Change::Lease { key, lease: Some(lease.clone()) });
            (if version == 0 { StatusCode::CREATED } else { StatusCode::OK }, lease, write)
        }
        None => {
            let held = leases.get(&key).ok_or_else(|| Status::not_found(&target.resource, &name))?;
            check_delete_options(target, head, body, &held)?;
            (StatusCode::OK, held, leases.removal(&key))
        }
    };
    guards.push(guard);
    let lost = if target.verb == Verb::Create { Status::already_exists } else { Status::conflict };
    let revision = storage.backend.commit(guards, change).await?.ok_or_else(|| lost(&target.resource, &name))?;
    stands["metadata"]["resourceVersion"] = revision.to_string().into();
    response::object(code, &stands, &Accept::of(head))
}

fn check_delete_options(target: &Target, head: &Parts, body: &[u8], held: &Value) -> Result<(), Status> {
    let options = match body {
        [] => return Ok(()),
        _ if encoding(head)? == Encoding::Protobuf => proto::unwrap(body)?.1,
        _ => body,
    };
    let options = Part::new(encoding(head)?, Bytes::copy_from_slice(options));
    if !options.list(Field("dryRun", 5))?.is_empty() {
        return Err(Status::bad_request(NO_DRY_RUN));
    }
    let preconditions = options.get(Field("preconditions", 2))?;
    for field in [Field("uid", 1), Field("resourceVersion", 2)] {
        let wanted = preconditions.text(field)?;
        if !wanted.is_empty() && held["metadata"][field.0] != wanted {
            return Err(Status::conflict(&target.resource, &target.name));
        }
    }
    Ok(())
}

/// Takes the leader's mirror, or a member's upload or corrections.
pub async fn write_data(storage: &Storage, node: &str, head: &Parts, body: Incoming) -> Result<(), Status> {
    let (data, resource) = (&storage.state.data, || parameter(head, "resource").parse::<Resource>());
    let change = match (&head.method, head.uri.path()) {
        (_, MIRROR_PATH) => return write_mirror(storage, node, resource()?, head, body).await,
        (&Method::PUT, UPLOAD_PATH) => {
            let (resource, list) = (resource()?, List::parse(encoding(head)?, &read_whole(body, UPLOAD_LIMIT).await?)?);
            data.check_upload(node, &resource, &list)?;
            Change::Upload { node: node.into(), resource, list }
        }
        (&Method::PUT, CORRECTIONS_PATH) => {
            let reaches =
                serde_json::from_slice(&read_whole(body, CORRECTIONS_LIMIT).await?).map_err(Malformed::from)?;
            Change::Correct { node: node.into(), reaches }
        }
        _ => return Err(Status::method_not_allowed()),
    };
    data.hear(node);
    storage
        .backend
        .commit(Vec::new(), change)
        .await?
        .map(drop)
        .ok_or_else(|| Status::conflict(&Resource::nodes(), node))
}

async fn write_mirror(
    storage: &Storage,
    node: &str,
    resource: Resource,
    head: &Parts,
    body: Incoming,
) -> Result<(), Status> {
    storage.backend.catch_up().await?;
    check_leads(storage, node)?;
    let body = read_whole(body, Reply::LIMIT).await?;
    // Again, since the Lease may have passed on or run out while the body came.
    let leads = check_leads(storage, node)?;
    let (data, out_of_step) = (&storage.state.data, Status::conflict(&resource, "the mirror"));
    let version = data.version_of(&resource);
    let unchanged = Guard::MirrorAt { resource: resource.clone(), version };
    let change = match head.method {
        Method::DELETE => Change::Drop { resource },
        Method::PUT => {
            let (list, rewind) = (List::parse(encoding(head)?, &body)?, parameter(head, "rewind") == "true");
            if list.version == 0 || !resource.may_be_pool_scoped() {
                return Err(Status::bad_request(
                    "the list has no resourceVersion, or is of a resource that a pool never shares",
                ));
            }
            if version.is_none() && data.versions().len() >= RESOURCE_LIMIT {
                return Err(Status::forbidden(format!("the coordinator holds {RESOURCE_LIMIT} resources already")));
            }
            // One that is behind is refused, unless the leader says that it is the cloud that has gone back.
            if Some(list.version) < version && !rewind {
                return Err(out_of_step);
            }
            Change::Replace { resource, list, rewind }
        }
        Method::POST => {
            let bound = |name| {
                parameter(head, name)
                    .parse()
                    .map_err(|_| Status::bad_request(format!("{name} must be a resourceVersion")))
            };
            let (from, to, encoding): (u64, u64, _) = (bound("from")?, bound("to")?, encoding(head)?);
            let changes = watch::changes(encoding, &body)?;
            if to < from || changes.iter().any(|(_, object)| object.version() <= from || object.version() > to) {
                return Err(Status::bad_request("the body is not the changes between the two versions"));
            }
            let collection = data.collection(&resource).filter(|_| version == Some(from));
            let format = collection
                .as_ref()
                .and_then(|collection| collection.format())
                // Earlier releases name no encoding when only the version has moved on.
                .filter(|format| format.encoding == encoding || changes.is_empty());
            let Some(format) = format else { return Err(out_of_step) };
            if collection.and_then(|collection| collection.size()) > Some(Reply::LIMIT) {
                return Err(Status::too_large(Reply::LIMIT));
            }
            if to == from {
                return Ok(());
            }
            Change::Append { resource, format: (*format).clone(), to, changes }
        }
        _ => return Err(Status::method_not_allowed()),
    };
    storage.backend.commit(vec![leads, unchanged], change).await?.map(drop).ok_or(out_of_step)
}

fn encoding(head: &Parts) -> Result<Encoding, Status> {
    Encoding::of(&head.headers).ok_or_else(|| Status::bad_request("the body must be JSON or protobuf"))
}
