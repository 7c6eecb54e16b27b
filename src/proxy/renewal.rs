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

impl Exchange {
    /// If only the time differs from the cloud's last word, a patch of it, with the same precondition.
    /// Otherwise the update, without the `managedFields` that the API server keeps anyway.
    pub(super) async fn send_renewal(
        &mut self,
        target: &Target,
        body: &Bytes,
    ) -> Result<Response<Body>, upstream::Error> {
        if Encoding::of(&self.head.headers) != Some(Encoding::Protobuf) {
            return self.send(response::body(body.clone())).await;
        }
        self.head.headers.remove(header::CONTENT_LENGTH);
        let mut was_refused = false;
        if let Some(patch) = self.renewal_patch(target, body) {
            let mut request = self.upstream_request(response::body(patch));
            *request.method_mut() = Method::PATCH;
            request
                .headers_mut()
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/merge-patch+json"));
            let mut response = self.cloud.send(&self.credential, request).await?;
            was_refused = response.status() == StatusCode::FORBIDDEN;
            // Only the update has the update's own answer to a Lease that has changed or gone.
            if !was_refused && !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::CONFLICT) {
                self.received(&mut response).await;
                return Ok(response);
            }
        }
        let slim = edit::without_managed_fields(body).unwrap_or_else(|_| body.clone());
        let response = self.send(response::body(slim)).await?;
        self.proxy.may_patch_lease.fetch_and(!(was_refused && response.status().is_success()), Relaxed);
        Ok(response)
    }

    fn renewal_patch(&self, target: &Target, body: &Bytes) -> Option<String> {
        const SPEC: Field = Field("spec", 2);
        let timeless = |lease: &Object| {
            let lease = Part::of(lease);
            lease.with(SPEC, &lease.get(SPEC).ok()?.with_list(Field("renewTime", 4), &[]).ok()?).ok()
        };
        let kept = self.proxy.cache.replies.find(&Identity::node(), &target.object_path());
        let held =
            kept.iter().filter_map(|kept| kept.object()).find(|(_, held)| held.encoding() == Encoding::Protobuf)?.1;
        let renewed =
            Object::from_body(Encoding::Protobuf, body).ok().filter(|_| self.proxy.may_patch_lease.load(Relaxed))?;
        let time = transcode::decode(Encoding::Protobuf, body).ok()?["spec"]["renewTime"].as_str()?.to_owned();
        (timeless(&held)? == timeless(&renewed)?).then(|| {
            json!({"metadata": {"resourceVersion": held.version().to_string()}, "spec": {"renewTime": time}})
                .to_string()
        })
    }
}
