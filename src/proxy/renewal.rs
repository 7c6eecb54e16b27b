//! kubelet's Lease renewal, in as few WAN bytes as leave the cloud with the same Lease.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header};
use serde_json::json;

use super::Exchange;
use crate::{
    api::{
        Encoding, Field, Object, Part, Target, edit,
        response::{self, Body},
        transcode,
    },
    identity::Identity,
    upstream,
};

/// If only the time differs from the cloud's last word, a patch of it, with the same precondition.
/// Otherwise the update, without the `managedFields` that the API server keeps anyway.
pub async fn send_renewal(
    exchange: &mut Exchange,
    target: &Target,
    body: &Bytes,
) -> Result<Response<Body>, upstream::Error> {
    if Encoding::of(&exchange.head.headers) != Some(Encoding::Protobuf) {
        return exchange.send(response::body(body.clone())).await;
    }
    exchange.head.headers.remove(header::CONTENT_LENGTH);
    let mut was_refused = false;
    if let Some(patch) = renewal_patch(exchange, target, body) {
        let mut request = exchange.upstream_request(response::body(patch));
        *request.method_mut() = Method::PATCH;
        request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/merge-patch+json"));
        let mut response = exchange.cloud.send(&exchange.credential, request).await?;
        was_refused = response.status() == StatusCode::FORBIDDEN;
        // Only the update has the update's own answer to a Lease that has changed or gone.
        if !was_refused && !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::CONFLICT) {
            exchange.received(&mut response).await;
            return Ok(response);
        }
    }
    let slim = edit::without_managed_fields(body).unwrap_or_else(|_| body.clone());
    let response = exchange.send(response::body(slim)).await?;
    exchange.proxy.may_patch_lease.fetch_and(!(was_refused && response.status().is_success()), Relaxed);
    Ok(response)
}

fn renewal_patch(exchange: &Exchange, target: &Target, body: &Bytes) -> Option<String> {
    const SPEC: Field = Field("spec", 2);
    let timeless = |lease: &Object| {
        let lease = Part::of(lease);
        lease.with(SPEC, &lease.get(SPEC).ok()?.with_list(Field("renewTime", 4), &[]).ok()?).ok()
    };
    let kept = exchange.proxy.cache.replies.find(&Identity::node(), &target.object_path());
    let held = kept.iter().filter_map(|kept| kept.object()).find(|(_, held)| held.encoding() == Encoding::Protobuf)?.1;
    let renewed =
        Object::from_body(Encoding::Protobuf, body).ok().filter(|_| exchange.proxy.may_patch_lease.load(Relaxed))?;
    let time = transcode::decode(Encoding::Protobuf, body).ok()?["spec"]["renewTime"].as_str()?.to_owned();
    (timeless(&held)? == timeless(&renewed)?).then(|| {
        json!({"metadata": {"resourceVersion": held.version().to_string()}, "spec": {"renewTime": time}}).to_string()
    })
}
