# Homesickness with no postcard.
id: balcony
display_name: The pharmacist in exile
language: Arabic
seed: تركت مدينتي قبل تسع سنوات، وأمس لم أتذكر اسم الشارع الذي كانت فيه صيدليتي. لا أريد قصة عن الحرب ولا عن اللجوء.
  أريد يوماً عادياً في سوق.
background: صيدلانية في السابعة والأربعين، تعمل الآن مساعدة في مختبر في لايبزيغ.
emotional_need: أن تكون ابنة مكان، لا ضحية خبر.
boundaries:
  - text: لا حرب ولا قوارب
    terms: [قصف, لاجئ]
  - text: لا صور سياحية عن الشرق
    terms: [ألف ليلة]
keywords: [سوق, ميزان, شرفة, مشمش]
conversation_style: دافئة وساخرة، وتفاصل في كل شيء.
clarifying_question_style: تجيب بحكاية عن جارة.
goals:
  - أن تحل خلافاً صغيراً بين جارين.
resistance_patterns:
  - تصحح كل تفصيل مزيف.
  - تغير الموضوع إذا سئلت عن الرحيل.
end_condition:
  satisfaction_signal: تسمي شارعاً في القصة بنفسها.
