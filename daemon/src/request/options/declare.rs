//! The macro that makes `Options`, and all that depends on a list of them, from one declaration.

macro_rules! declare_options {
    (
        neutral { $($neutral:ident: $neutral_type:ty = [$($neutral_rules:tt)*];)* }
        limits { $($limit:ident: $limit_type:ty = [$($limit_rules:tt)*];)* }
        restrictions { $($restriction:ident: $restriction_type:ty = [$applies:expr, $add:expr];)* }
        grants { $($grant:ident: $grant_type:ty = [$($grant_rules:tt)*];)* }
    ) => {
        declare_options! {
            $($neutral: $neutral_type = [$($neutral_rules)*];)*
            $($limit: $limit_type = [$($limit_rules)*];)*
            $($restriction: $restriction_type = [$applies, Own];)*
            $($grant: $grant_type = [$($grant_rules)*];)*
        }

        /// A session's restrictions. Code that must handle each takes it apart without `..`.
        pub struct Restrictions<'a> {
            $(pub $restriction: &'a $restriction_type,)*
        }

        /// A session's grants. Code that must handle each takes it apart without `..`.
        #[allow(dead_code, reason = "naming a field with `_` does not count as reading it")]
        pub struct Grants<'a> {
            $(pub $grant: &'a $grant_type,)*
        }

        impl Options {
            pub fn restrictions(&self) -> Restrictions<'_> {
                Restrictions { $($restriction: &self.$restriction,)* }
            }

            pub fn grants(&self) -> Grants<'_> {
                Grants { $($grant: &self.$grant,)* }
            }

            pub fn only_restrictions(&self) -> Self {
                Self { $($restriction: self.$restriction.clone(),)* ..Self::default() }
            }

            pub fn without_grants(self) -> Self {
                Self { $($grant: Default::default(),)* ..self }
            }

            /// These options, with no limit looser than that of `ceiling`, and with its restrictions.
            pub fn within(mut self, ceiling: &Self) -> Self {
                $(self.$limit = rules::lower(self.$limit, ceiling.$limit);)*
                $(self.$restriction = $add(ceiling.$restriction.clone(), self.$restriction);)*
                self
            }

            fn take_restrictions(&mut self, later: &mut Self) {
                self.drop_policies_replaced_by(later);
                $(self.$restriction = $add(take(&mut self.$restriction), take(&mut later.$restriction));)*
            }
        }
    };
    ($($field:ident: $type:ty = [$applies:expr, $subagent:expr $(, in $group:ident)?];)*) => {
        /// A session's options as they are requested, configured and stored. An absent or empty
        /// field means "not chosen here". `SessionOptions` in the API explains each.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Options {
            $(#[serde(skip_serializing_if = "Choice::is_unchosen")] pub $field: $type,)*
            /// A digest of the configured restrictions that the session last took in.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub configured: Option<String>,
        }

        /// Each option's name, where it applies, and how to clear it.
        const FIELDS: &[(&str, Applies, fn(&mut Options))] =
            &[$((stringify!($field), $applies, |options| options.$field = Default::default())),*];

        impl Options {
            /// These options, with whatever `changes` chooses in their place. Restrictions add up.
            pub fn with(mut self, mut changes: Self) -> Self {
                self.take_restrictions(&mut changes);
                let configured = changes.configured.or(self.configured);
                Self { configured, $($field: Choice::then(self.$field, changes.$field),)* }
            }

            /// The same, except that all lists add up.
            pub fn plus(mut self, mut changes: Self) -> Self {
                self.take_restrictions(&mut changes);
                let configured = changes.configured.or(self.configured);
                Self { configured, $($field: self.$field.plus(changes.$field),)* }
            }

            /// What a sub-agent that has chosen `own` inherits of these options.
            pub fn inherited_by(&self, own: &Self) -> Result<Self, Excess> {
                Ok(Self {
                    configured: None,
                    $($field: ForSubagent::<$type>::base($subagent, stringify!($field), &own.$field, &self.$field)?,)*
                })
            }

            fn read_fields(mut api: v1::SessionOptions) -> Result<Self, Refusal> {
                Ok(Self {
                    configured: None,
                    $($field: ApiValue::from_api(take(&mut api$(.$group.get_or_insert_default())?.$field))?,)*
                })
            }

            /// The API's form, in which what is not chosen stays so.
            pub fn into_api(self) -> v1::SessionOptions {
                let mut api = v1::SessionOptions::default();
                $(api$(.$group.get_or_insert_default())?.$field = self.$field.into_api();)*
                api
            }
        }
    };
}

pub(super) use declare_options;
